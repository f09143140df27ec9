"""Draws error against time for each method, from the JSON of `bench_sparse`: its case h3, and its first of errors."""

import math
from collections.abc import Iterator
from typing import Any

from .chart import BOTTOM, HEIGHT, LEFT, WIDTH, draw, text

METHODS = {
    "thyme": ("Thyme, 10% to 40%", "#1a7f37"),
    "sol": ("kitchen, 10% to 30%", "#57606a"),
    "sol-extra": ("with 256 extra keys", "#8250df"),
    "sol-regrouped": ("regrouped", "#bc4c00"),
}
TICKS, LARGEST_ERROR = (5, 10, 20, 40, 80, 160), 0.3


def place(ms: float, error: float) -> tuple[float, float]:
    across = math.log(ms / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return LEFT + WIDTH * across, BOTTOM - HEIGHT * error / LARGEST_ERROR


def elements(rows: list[dict[str, Any]]) -> Iterator[str]:
    times = {row["name"]: row["ms"] for row in rows if row["case"] == "h3" and "ms" in row}
    errors = {row["name"]: row["error"] for row in reversed(rows) if row["case"].startswith("error") and "error" in row}
    if not times.keys() & errors.keys():
        raise SystemExit("The file needs the case h3, and one of errors.")
    for error in (0, 0.1, 0.2, 0.3):
        y = place(TICKS[0], error)[1]
        yield f'<path d="M{LEFT} {y:.0f}h{WIDTH + 10}" stroke="#d0d7de"/>'
        yield text(LEFT - 8, y + 4, f"{error:g}", "end")
    yield from (text(place(ms, 0)[0], BOTTOM + 18, str(ms)) for ms in TICKS)
    yield text(LEFT + WIDTH / 2, BOTTOM + 40, "milliseconds, for 56 heads of 37,810 tokens")
    yield f'<g transform="rotate(-90)">{text(HEIGHT / 2 - BOTTOM, 24, "error on V-JEPA 2")}</g>'
    for line, (method, (label, colour)) in enumerate(METHODS.items()):
        names = [name for name in times.keys() & errors.keys() if name.rstrip("-0123456789") == method]
        points = sorted(place(times[name], errors[name]) for name in names)
        yield f'<polyline points="{" ".join(f"{x:.0f},{y:.0f}" for x, y in points)}" fill="none" stroke="{colour}"/>'
        yield from (text(x, y + 4, "●", colour=colour) for x, y in points)
        yield text(LEFT + WIDTH + 30, 50 + 22 * line, label, "start", colour)
    for name, label in (("thyme", "default"), ("thyme-dense", "dense")):
        if name in times.keys() & errors.keys():
            x, y = place(times[name], errors[name])
            yield text(x, y + 4, "●", colour=METHODS["thyme"][1]) + text(x + 8, y - 6, label, "start")


if __name__ == "__main__":
    draw(elements, __doc__)

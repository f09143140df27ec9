"""Draws speed against memory, relative to stock, from the JSON of `bench_models`."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

CASES = {
    "h3": ("MiniMax H3", "●"),
    "wan14b-480p": ("Wan 14B 480p", "■"),
    "wan14b-720p": ("Wan 14B 720p", "▲"),
    "wan5b": ("Wan 5B", "◆"),
}
STACKS = {
    "thyme": ("Thyme", "#1a7f37"),
    "kj-chunks": ("Sage, INT8 and chunks", "#8250df"),
    "kj-sage": ("Sage and INT8", "#bc4c00"),
    "stock": ("stock BF16", "#57606a"),
}
LEFT, BOTTOM, WIDTH, HEIGHT = 70, 290, 440, 270


def text(x: float, y: float, content: str, anchor: str = "middle", colour: str = "#24292f") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{content}</text>'


def elements(rows: list[dict[str, Any]]) -> Iterator[str]:
    found = {(row["case"], row["name"]): row for row in rows if "ms" in row}
    points = [
        (row["peak_mib"] / stock["peak_mib"], stock["ms"] / row["ms"], CASES[case][1], STACKS[name][1])
        for (case, name), row in found.items()
        if case in CASES and name in STACKS and (stock := found.get((case, "stock")))
    ]
    if not points:
        raise SystemExit("The file has no standard case with a `stock` row.")
    top = int(max(speed for _, speed, _, _ in points)) + 1
    for speed in range(top + 1):
        y = BOTTOM - HEIGHT * speed / top
        yield f'<path d="M{LEFT} {y:.0f}h{WIDTH + 10}" stroke="#d0d7de"/>'
        yield text(LEFT - 8, y + 4, f"{speed}×", "end")
    for percent in range(0, 101, 25):
        yield text(LEFT + WIDTH * percent / 100, BOTTOM + 18, f"{percent}%")
    yield text(LEFT + WIDTH / 2, BOTTOM + 40, "working memory, of stock")
    yield f'<g transform="rotate(-90)">{text(HEIGHT / 2 - BOTTOM, 24, "speed, of stock")}</g>'
    for memory, speed, mark, colour in points:
        yield text(LEFT + WIDTH * memory, BOTTOM - HEIGHT * speed / top + 4, mark, colour=colour)
    legend = [*STACKS.values(), ("", ""), *((f"{mark} {label}", "#24292f") for label, mark in CASES.values())]
    for line, (label, colour) in enumerate(legend):
        if label:
            yield text(LEFT + WIDTH + 30, 50 + 22 * line, label, "start", colour)


def draw(elements: Callable[[list[dict[str, Any]]], Iterator[str]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="345" font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        *elements(json.loads(options.results.read_text("utf-8"))["rows"]),
        "</svg>\n",
    ]
    options.svg.write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    draw(elements, __doc__)

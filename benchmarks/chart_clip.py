"""Draws each clip's seconds by stage, from the JSON of `bench_clip`."""

from collections.abc import Iterator
from typing import Any

from .chart import draw, text

CLIPS = {"wan14b-i2v": "Wan 14B, 480p, 4 steps", "h3-i2v": "MiniMax H3, 1344×768, 8 steps"}
ROWS = {
    "stock-int8": "stock, INT8 file",
    "kj-sage": "with SageAttention",
    "thyme": "Thyme",
    "thyme-sparse": "Thyme, sparse",
    "thyme-sparse-fast": "and a fast VAE",
}
STAGES = {"encode": "#8250df", "sample": "#1a7f37", "decode": "#bc4c00"}
LEFT, WIDTH, HEIGHT = 160, 490, 325


def elements(rows: list[dict[str, Any]]) -> Iterator[str]:
    timed = [row for row in rows if row["case"] in CLIPS and "seconds" in row]
    if not timed:
        raise SystemExit("The file has no timed clip.")
    y, line = 0, HEIGHT // max(len(timed) + len(CLIPS) + 1, 9)
    for case, title in CLIPS.items():
        own = [row for row in timed if row["case"] == case]
        y += line * bool(own)
        yield from [text(LEFT, y, title, "start")] * bool(own)
        for row in own:
            x, y, scale = LEFT, y + line, WIDTH / max(each["seconds"] for each in own)
            yield text(LEFT - 8, y, ROWS[row["name"]], "end")
            for stage, colour in STAGES.items():
                width = row[f"{stage}_seconds"] * scale
                yield f'<rect x="{x:.1f}" y="{y - 14}" width="{width:.1f}" height="18" fill="{colour}"/>'
                x += width
            yield text(x + 6, y, f"{row['seconds']:.1f} s", "start")
    for index, (stage, colour) in enumerate(STAGES.items()):
        yield text(LEFT + 100 * index, y + line + 5, f"■ {stage}", "start", colour)


if __name__ == "__main__":
    draw(elements, __doc__)

"""Draws the examples' thumbnails, a sprig of thyme under a title: `python -m harness.thumbnails`."""

import cmath
import math

from PIL import Image, ImageDraw, ImageFont

from . import ROOT

SIDE = 400  # the template browser's cards are square
_FINE = 3  # drawn this much larger and then reduced, for smooth edges
_STEM, _LEAF, _FLOWER = "#8a9a6b", "#9fd08a", "#e3c4f2"
TITLES = {
    "MiniMax H3 image to video": ("MiniMax H3", "image to video", "#43285c"),
    "Wan 2.2 14B image to video": ("Wan 2.2 14B", "image to video", "#1d3f63"),
    "LTX-2.3 image to video": ("LTX-2.3", "image to video", "#5e2d2d"),
    "Qwen-Image edit": ("Qwen-Image", "edit a picture", "#17484c"),
    "Compare Thyme with the stock model": ("Compare", "on your own card", "#24452a"),
    "Convert and save an INT8 checkpoint": ("Save as INT8", "convert once", "#54401c"),
    "Wan 2.1 14B in WanVideoWrapper": ("Wan 2.1 14B", "in WanVideoWrapper", "#333a47"),
}


def _pixels(points: list[complex]) -> list[tuple[float, float]]:
    return [(point.real * _FINE, point.imag * _FINE) for point in points]


def _leaf(draw: ImageDraw.ImageDraw, foot: complex, angle: float, length: float, colour: str) -> None:
    edge = [complex(step / 16, 0.24 * math.sin(math.pi * step / 16)) for step in range(17)]
    outline = edge + [point.conjugate() for point in reversed(edge)]
    draw.polygon(_pixels([foot + point * cmath.rect(length, angle) for point in outline]), colour)


def _sprig(draw: ImageDraw.ImageDraw, foot: complex, angle: float, bend: float, joints: int) -> None:
    for joint in range(joints):
        tip, angle = foot + cmath.rect(34, angle), angle + bend
        draw.line(_pixels([foot, tip]), _STEM, 3 * _FINE)
        for side in (-0.9, 0.9):
            _leaf(draw, tip, angle + side, 36 - 2.5 * joint, _LEAF)
        foot = tip
    for petal in range(-2, 3):
        _leaf(draw, foot, angle + 0.6 * petal, 20, _FLOWER)


def thumbnail(title: str, subtitle: str, background: str) -> Image.Image:
    image = Image.new("RGB", (SIDE * _FINE,) * 2, background)
    draw = ImageDraw.Draw(image)
    for angle, bend, joints in ((-2.35, -0.09, 6), (-1.6, 0.03, 5), (-0.8, 0.09, 6)):
        _sprig(draw, complex(SIDE / 2, SIDE + 5), angle, bend, joints)
    for text, size, height in ((title, 56, 105), (subtitle, 32, 158)):
        draw.text((SIDE / 2 * _FINE, height * _FINE), text, "white", ImageFont.load_default(size * _FINE), "ms")
    return image.reduce(_FINE)


if __name__ == "__main__":
    for name, look in TITLES.items():
        thumbnail(*look).save(ROOT / "workflows" / f"{name}.jpg", quality=80, optimize=True)

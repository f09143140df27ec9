"""The model families whose blocks we know."""

from ..settings import Module
from .family import Family
from .h3 import H3
from .ltx2 import Ltx2
from .qwen_image import QwenImage
from .transformer import uncompiled
from .wan import Wan
from .z_image import ZImage

FAMILIES: tuple[Family, ...] = (Wan(), H3(), Ltx2(), QwenImage(), ZImage())
ANY_TRANSFORMER = Family()


def family_of(network: Module) -> Family:
    return next((each for each in FAMILIES if isinstance(uncompiled(network), each.network)), ANY_TRANSFORMER)

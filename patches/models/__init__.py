"""The model families whose blocks we know."""

from ..settings import Module
from .family import Family, uncompiled
from .h3 import H3
from .wan import Wan

FAMILIES: tuple[Family, ...] = (Wan(), H3())


def family_of(network: Module) -> Family | None:
    return next((family for family in FAMILIES if isinstance(uncompiled(network), family.network)), None)

"""The model families whose blocks we know."""

from torch import nn

from .family import Family
from .h3 import H3
from .wan import Wan

FAMILIES: tuple[Family, ...] = (Wan(), H3())


def family_of(network: nn.Module) -> Family | None:
    return next((family for family in FAMILIES if isinstance(uncompiled(network), family.network)), None)


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)

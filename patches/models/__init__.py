"""The model families whose blocks we know."""

from ..settings import Module
from .family import Family
from .h3 import H3
from .wan import Wan

FAMILIES: tuple[Family, ...] = (Wan(), H3())


def family_of(network: Module) -> Family | None:
    return next((family for family in FAMILIES if isinstance(uncompiled(network), family.network)), None)


def uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def module_names(network: Module) -> dict[Module, str]:
    """As the checkpoint has them, whether or not a part is compiled."""
    return {part: name.replace("._orig_mod", "") for name, part in uncompiled(network).named_modules()}


def linear_names(network: Module) -> list[str]:
    return [name for part, name in module_names(network).items() if hasattr(part, "in_features")]

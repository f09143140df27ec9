"""What other nodes have put into a forward's `transformer_options`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_patcher
import comfy.ops
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP, get_all_wrappers

from ...settings import Module, Options
from ..foreign import Inspector, Ours, functions_of, pack_of

SLOT = "optimized_attention_override"
# The host's names for its dense attentions that are not exact, as the user knows them.
_INEXACT = {"attention_sage": "SageAttention", "attention_comfy_kitchen_int8": "comfy-kitchen's attention"}
_EXACT = ("attention_pytorch", "attention_flash", "attention_xformers", "attention_split", "attention_sub_quad")
_HOSTS_FOLDERS = [Path(comfy.model_patcher.__file__).parents[1] / name for name in ("comfy", "comfy_extras")]


def exact_attention(hosts: Callable[..., Any]) -> Callable[..., Any]:
    """The host's attention, unless an option has made that an 8-bit one."""
    return attention.attention_pytorch if getattr(hosts, "__name__", None) in _INEXACT else hosts


def is_pytorchs(exact: Callable[..., Any]) -> bool:
    """Whether this attention of the host's only calls PyTorch's, with no pack's code on the way."""
    watches = map(Inspector(("comfy.",)).watch_function, (exact, comfy.ops.scaled_dot_product_attention))
    return exact is attention.attention_pytorch and not any(watch() for watch in watches)


def hosts_dense_choice(override: Any) -> str | None:
    """Its name, if the override is only the host's own way to choose among its dense attentions."""
    code = getattr(override, "__code__", None)
    if code is None or code.co_filename != comfy.model_patcher.__file__:
        return None
    chosen = list(inspect.getclosurevars(override).nonlocals.values())
    names = [name for name in (*_INEXACT, *_EXACT) if chosen == [getattr(attention, name, None)]]
    return _INEXACT.get(names[0], "its exact attention") if names else None


def replaced_attention(options: Options) -> str | None:
    """Which choice of the user's Thyme's attention takes the place of."""
    if name := hosts_dense_choice(options.get(SLOT)):
        return f"{name}, which the node ModelAttentionBackend chose"
    name = _INEXACT.get(attention.optimized_attention.__name__)
    return name and f"{name}, which a command-line option chose"


def author_of(override: Any) -> str:
    """A pack may have handed its function to the host's own way of setting an override."""
    if getattr(getattr(override, "__code__", None), "co_filename", None) == comfy.model_patcher.__file__:
        override = next(iter(inspect.getclosurevars(override).nonlocals.values()), override)
    return pack_of(override)


def is_hosts_sparse_node(override: Any) -> bool:
    """What that node passes on, it means to be dense."""
    files = (Path(function.__code__.co_filename) for function in functions_of(override)) if override else ()
    return any("sparse" in file.stem and file.is_relative_to(_HOSTS_FOLDERS[1]) for file in files)


def chooses_sparse_attention(module: Module) -> bool:
    """Newer checkpoints name their attention. Dense INT8 is ours to replace; anything else changes the picture."""
    choice = getattr(module, "comfy_attention", None)
    if choice is None or choice.function is None:
        return False
    return getattr(choice, "method", None) != "comfy_kitchen_int8"


def hidden_code(options: Options) -> str | None:
    """A pack whose code runs inside the forward, where it could patch a block just before that is entered."""
    replacements = (each for group in options.get("patches_replace", {}).values() for each in group.values())
    patches = (each for group in options.get("patches", {}).values() for each in group)
    for each in (*get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options), *replacements, *patches):
        files = (Path(function.__code__.co_filename) for function in functions_of(each))
        if not (isinstance(each, Ours) or all(any(map(file.is_relative_to, _HOSTS_FOLDERS)) for file in files)):
            return pack_of(each)
    return None

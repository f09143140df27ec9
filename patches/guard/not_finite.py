"""Finds where a NaN or an Inf began. The failed step is run again and watched, so a healthy one pays for no checks."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..settings import Module

SourceOf = Callable[[Module], Module | None]  # the layer that an INT8 one was converted from

_UPSTREAM = "Check the latent, the prompt's encoder, and other packs' patches."
_RECEIVED = "{} is the first block that has it, and received it, so no kernel of Thyme's made it. " + _UPSTREAM


class NotFiniteError(RuntimeError):
    def __init__(self, origin: str) -> None:
        super().__init__(f"Thyme stopped sampling, as NaN or Inf would make the video black. {origin}")


def is_finite(x: object) -> bool:
    """Anything but a floating-point tensor counts as finite."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_meta:
        return True
    wide = x if x.itemsize > 1 else x.bfloat16()  # FP8 has no arithmetic
    return (wide - wide).sum().item() == 0  # isfinite and all would be two more sets of kernels for a card to load


def stop(
    blocks: dict[str, Module],
    dtype: torch.dtype,
    compiled: bool,
    step: Callable[[], object],
    network: Module = None,
    source_of: SourceOf = lambda _: None,
) -> None:
    """Raises NotFiniteError, which says where `step` goes wrong."""
    names = {block: name for name, block in blocks.items()}
    received: dict[Module, bool] = {}

    def around_the_blocks() -> str | None:
        return None if network is None else _in_weights(network.named_modules(memo=set(names)), source_of)

    def before(block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        received[block] = not all(map(is_finite, (*args, *kwargs.values())))

    def after(block: Module, _: object, result: Any) -> None:
        if not all(map(is_finite, result if isinstance(result, tuple) else (result,))):
            name = names[block]
            if received[block]:
                raise NotFiniteError(around_the_blocks() or _RECEIVED.format(name))
            raise NotFiniteError(_in_weights(block.named_modules(prefix=name), source_of) or _made_in(name, dtype))

    with contextlib.ExitStack() as watching:
        if compiled:
            watching.enter_context(torch.compiler.set_stance("force_eager"))
        for block in names:
            watching.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            watching.enter_context(block.register_forward_hook(after))
        try:
            step()
        except NotFiniteError:
            raise
        except RuntimeError as error:  # a model with a cache may not be able to repeat a step
            raise NotFiniteError(around_the_blocks() or "The step could not be repeated to find the block.") from error
    raise NotFiniteError(
        around_the_blocks() or f"No block that Thyme knows gave one when the step was repeated. {_UPSTREAM}"
    )


def _in_weights(parts: Iterable[tuple[str, Module]], source_of: SourceOf) -> str | None:
    for name, part in parts:
        if key := _damaged_key(part):
            source = source_of(part)  # a converted layer's own keys are not the file's
            key = f"{name}.{key if source is None else _damaged_key(source) or 'weight'}"
            key = key.replace("_orig_mod.", "").lstrip(".")
            return f"It is in the checkpoint's own {key}, or in a LoRA merged into that. Download the file again."
        for function in getattr(part, "weight_function", ()):
            if not all(map(is_finite, getattr(function, "tensors_in_use", list)())):
                return f"It is in a LoRA on {function.key}. Remove LoRAs one at a time."
    return None


def _damaged_key(part: Module) -> str | None:
    for key, value in part.state_dict().items():
        if "." not in key and key != "codes" and not is_finite(value):  # WanVideoWrapper carries our codes as floats
            return "weight" if key == "scales" else key
    return None


def _made_in(name: str, dtype: torch.dtype) -> str:
    cure = "Load the model in BF16, since FP16 overflows. If it stays, set" if dtype == torch.half else "Set"
    return (
        f"It was made in {name}, from finite inputs and weights, so Thyme's kernels may be at fault. "
        f"{cure} Thyme Backend Selector's attention to exact, or put {name} in keep_exact, and report which helped."
    )

"""Finds where a NaN or an Inf began. The failed step is run again and watched, so a healthy one pays for no checks."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..settings import Module

_UPSTREAM = "Check the latent, the prompt's encoder, and other packs' patches."


class NotFiniteError(RuntimeError):
    def __init__(self, origin: str) -> None:
        super().__init__(f"Thyme stopped sampling, as NaN or Inf would make the video black. {origin}")


def is_finite(x: object) -> bool:
    """Anything but a floating-point tensor counts as finite."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return True
    wide = x if x.itemsize > 1 else x.bfloat16()  # FP8 has no arithmetic
    return (wide - wide).sum().item() == 0  # isfinite and all would be two more sets of kernels for a card to load


def stop(blocks: dict[str, Module], dtype: torch.dtype, compiled: bool, step: Callable[[], object]) -> None:
    """Raises NotFiniteError, which says where `step` goes wrong."""
    names = {block: name for name, block in blocks.items()}
    received: dict[Module, bool] = {}

    def before(block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        received[block] = not all(map(is_finite, (*args, *kwargs.values())))

    def after(block: Module, _: object, result: Any) -> None:
        if not all(map(is_finite, result if isinstance(result, tuple) else (result,))):
            raise NotFiniteError(_origin(dtype, block, names[block], received[block]))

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
            raise NotFiniteError("The step could not be repeated to find the block.") from error
    raise NotFiniteError(f"No block that Thyme knows gave one when the step was repeated. {_UPSTREAM}")


def _origin(dtype: torch.dtype, block: Module, name: str, received: bool) -> str:
    if received:
        return f"{name} is the first block that has it, and received it, so no kernel of Thyme's made it. {_UPSTREAM}"
    for key, value in block.state_dict().items():
        if not (key.endswith(".codes") or is_finite(value)):  # WanVideoWrapper carries our codes as floats
            return f"It is in the checkpoint's own {name}.{key}. Download the file again."
    for function in (function for part in block.modules() for function in getattr(part, "weight_function", ())):
        branch = getattr(function, "side_branch", None)
        if branch and not (is_finite(branch.up) and is_finite(branch.down.scales)):
            return f"It is in a LoRA on {function.key}. Remove LoRAs one at a time."
    cure = "Load the model in BF16, since FP16 overflows. If it stays, set" if dtype == torch.half else "Set"
    return (
        f"It was made in {name}, from finite inputs and weights, so Thyme's kernels may be at fault. "
        f"{cure} Thyme Backend Selector's attention to exact, or put {name} in keep_exact, and report which helped."
    )

"""Looks at one block while ComfyUI samples, when its weights and patches are in place."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.cuda import Event
from torch.nn import Module

from harness.host import Model

from ..inputs import checked_rows

Before = Callable[[Module, tuple[Any, ...], dict[str, Any]], None]
After = Callable[[Module, tuple[Any, ...], Tensor], None]


def watch(model: Model, before: Before, after: After | None = None, *, forward: int = 0, block: int = 0) -> Model:
    """A clone that has hooks around one block during one of its forwards, and none during the others."""
    forwards = itertools.count()

    def wrapper(executor: Any, *args: Any, **kwargs: Any) -> Any:
        if next(forwards) != forward:
            return executor(*args, **kwargs)
        module = executor.class_obj.diffusion_model.blocks[block]
        with (
            module.register_forward_pre_hook(before, with_kwargs=True),
            module.register_forward_hook(after or (lambda *_: None)),
        ):
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key("apply_model", "benchmarks.probes", wrapper)
    return model


def with_block_times(model: Model) -> tuple[Model, list[tuple[Event, Event]]]:
    """A clone of a Wan model that marks, in each forward, when the GPU reaches the first block and the head."""
    marks: list[tuple[Event, Event]] = []

    def wrapper(executor: Any, *args: Any, **kwargs: Any) -> Any:
        network = executor.class_obj.diffusion_model
        start, end = Event(enable_timing=True), Event(enable_timing=True)
        marks.append((start, end))
        with (
            network.blocks[0].register_forward_pre_hook(lambda *_: start.record()),
            network.head.register_forward_pre_hook(lambda *_: end.record()),
        ):
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key("apply_model", "benchmarks.block_times", wrapper)
    return model, marks


def sampled_rows(stream: Tensor) -> Tensor:
    rows = stream.flatten(0, -2)
    return rows[checked_rows(len(rows))].float()


class BlockUpdate:
    """A block's output minus its input, in the first forward, on a sample of tokens."""

    def __init__(self) -> None:
        self.rows = torch.empty(0)

    def watching(self, model: Model) -> Model:
        """A clone of a ComfyUI model, whose first block is watched."""
        return watch(model, self._before, self._after)

    def watch_once(self, block: Module) -> None:
        """For WanVideoWrapper, whose blocks give several results."""

        def after(_: Module, args: tuple[Any, ...], results: tuple[Any, ...]) -> None:
            self._after(block, args, results[0])
            for hook in hooks:
                hook.remove()

        hooks = block.register_forward_pre_hook(self._before, with_kwargs=True), block.register_forward_hook(after)

    def _before(self, block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.rows = -sampled_rows(args[0])

    def _after(self, block: Module, args: tuple[Any, ...], output: Tensor) -> None:
        self.rows += sampled_rows(output)

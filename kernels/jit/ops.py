"""Makes a launcher a torch.library op, so that torch.compile traces through it without a graph break."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch

from .replay import replayed

P = ParamSpec("P")


def kernel_op(*outputs: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """For a function that only writes into its arguments named `outputs`; so its fake has nothing to do."""

    def register(function: Callable[P, None]) -> Callable[P, None]:
        op = torch.library.custom_op(f"thyme::{function.__name__.lstrip('_')}", function, mutates_args=outputs)
        op.register_fake(lambda *_, **__: None)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            # torch's dispatcher costs more than the launch, so eager calls go around it.
            (op if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return register


def launch_op(*outputs: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """A `kernel_op` that only launches kernels of ours."""
    return lambda function: kernel_op(*outputs)(replayed(function))

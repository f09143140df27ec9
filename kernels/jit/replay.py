"""Remembers what a launcher launched for given addresses and shapes, and launches that again.

A model meets the same addresses at every step, and in a short block, working out a launch takes longer than its kernel.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, cast

from torch import Tensor

from .driver import Launch
from .launcher import recording

P = ParamSpec("P")
_MOST_REMEMBERED = 8192  # for each launcher


def replayed(launcher: Callable[P, None]) -> Callable[P, None]:
    """For a function of positional arguments that does nothing but `launch`, unless it has to copy one of them."""
    remembered: dict[tuple[Any, ...], list[Launch]] = {}

    @functools.wraps(launcher)
    def call(*args: Any) -> None:
        facts: list[Any] = []  # flat, as nested keys are objects enough to set off a full garbage collection
        for x in args:
            facts += (x.data_ptr(), *x.shape, *x.stride(), x.dtype) if isinstance(x, Tensor) else (x,)
        if (launches := remembered.get(key := tuple(facts))) is not None:
            for launch in launches:
                launch()
            return
        with recording() as (launches, read):
            cast(Callable[..., None], launcher)(*args)
        if _storages(read) <= _storages(args):  # a copy would be gone by the next call
            if len(remembered) == _MOST_REMEMBERED:
                remembered.clear()
            remembered[key] = launches

    return cast(Callable[P, None], call)


def _storages(values: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in values if isinstance(x, Tensor)}

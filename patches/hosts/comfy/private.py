"""This folder reads private state of ComfyUI and its libraries. Where that has changed, it takes the plain way."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from ....kernels.notices import notice

P = ParamSpec("P")
T = TypeVar("T")


def unless_changed(instead: Any, consequence: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function that reads private state. It gives `instead` where that is not as expected."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except (AttributeError, KeyError, TypeError, ValueError):
                notice(f"this version of ComfyUI keeps its weights in a way that Thyme does not know, so {consequence}")
                return instead

        return call

    return decorate


@contextlib.contextmanager
def showing(owner: object, **attributes: Any) -> Iterator[None]:
    """Gives an object other attributes for a while."""
    state = vars(owner)
    real = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            state.pop(name, None)
        state.update(real)

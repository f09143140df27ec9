"""Remembers what a launcher launched for given shapes, and launches that again at the next call's addresses.

In a short block, working out a launch takes longer than its kernel. Under ComfyUI's allocator addresses seldom repeat.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, cast

from torch import Tensor

from .launcher import Launch, recording

P = ParamSpec("P")
Place = tuple[int, int]  # which of the tensor arguments, and how many bytes past its address
_MOST_REMEMBERED = 4096  # for each launcher
_ALIGNMENT = 16  # all that a launcher may ask of an address


def replayed(launcher: Callable[P, None]) -> Callable[P, None]:
    """For a function of positional arguments that does nothing but `launch`, unless it has to copy one of them."""
    remembered: dict[tuple[Any, ...], list[tuple[Launch, list[Place]]]] = {}

    @functools.wraps(launcher)
    def call(*args: Any) -> None:
        facts: list[Any] = []
        addresses = []
        for x in args:
            if isinstance(x, Tensor):
                addresses.append(address := x.data_ptr())
                facts.append((address % _ALIGNMENT, x.shape, x.stride(), x.dtype, x.get_device()))
            else:
                facts.append(x)
        if (launches := remembered.get(key := tuple(facts))) is not None:
            for launch, places in launches:
                launch([addresses[argument] + offset for argument, offset in places])
            return
        own = [x.detach() if isinstance(x, Tensor) else x for x in args]  # one tensor may be given twice
        with recording() as record:
            cast(Callable[..., None], launcher)(*own)
        given = [x for x in own if isinstance(x, Tensor)]
        try:
            launches = [(launch, [_place(x, given) for x in tensors]) for launch, tensors in record]
        except LookupError:
            return
        if len(remembered) == _MOST_REMEMBERED:
            remembered.clear()
        remembered[key] = launches

    return cast(Callable[P, None], call)


def _place(x: Tensor, given: Sequence[Tensor]) -> Place:
    """Raises LookupError for a copy, which would be gone by the next call, or a view of who knows which argument."""
    storage = x.untyped_storage().data_ptr()
    found = [at for at, each in enumerate(given) if each is x]
    found = found or [at for at, each in enumerate(given) if each.untyped_storage().data_ptr() == storage]
    if len(found) != 1:
        raise LookupError
    return found[0], x.data_ptr() - given[found[0]].data_ptr()

"""Tells the host's own code from what another pack has put in its place."""

from collections.abc import Callable, Sequence

import torch

from ..blocks.host import Host
from ..settings import Module

Watch = Callable[[], str | None]  # names a pack that has patched what it watches


class Ours:
    """Marks a callable that Thyme puts on a module."""


def watch(host: Host, called: Sequence[Module] = (), methods: Sequence[tuple[Module, str]] = ()) -> Watch:
    def is_hosts(module: Module, method: str) -> bool:
        function = getattr(module, method)
        bound = getattr(function, "__self__", None) is module
        return isinstance(function, Ours) or (bound and function.__module__.startswith(host.packages))

    def patched_by() -> str | None:
        if not torch.compiler.is_compiling():  # traced code has what was found just before its forward
            hooked = any(each._forward_hooks or each._forward_pre_hooks for each in called)
            found[0] = "another pack" if hooked or not all(is_hosts(*each) for each in every) else None
        return found[0]

    found: list[str | None] = [None]
    every = [*methods, *((each, "forward") for each in called)]
    return patched_by

"""Fallbacks are never silent: each cause is logged once, and kept for the report."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_logger = logging.getLogger("thyme")
_recorded: list[str] = []
_remarked: set[str] = set()


class Journal:
    """What happened in one run. Each run has its own, so another model or card neither adds to it nor clears it."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet  # whether its notices stay out of the console
        self.notices: dict[str, None] = {}  # an ordered set
        self.remarks: dict[str, None] = {}
        self.decisions: defaultdict[str, dict[Any, Any]] = defaultdict(dict)  # by operation

    @contextmanager
    def open(self) -> Iterator[None]:
        """For this thread."""
        token = current_journal.set(self)
        try:
            yield
        finally:
            current_journal.reset(token)


current_journal: ContextVar[Journal | None] = ContextVar("thyme_journal", default=None)


@torch.compiler.assume_constant_result  # under torch.compile it runs while tracing, and breaks no graph
def notice(message: str) -> None:
    if journal := current_journal.get():
        journal.notices[message] = None
    if message not in _recorded and not (journal and journal.quiet):
        _recorded.append(message)
        _logger.warning("Thyme: %s", message)


def remark(message: str) -> None:
    """For what the user should know, though nothing fell back."""
    if journal := current_journal.get():
        journal.remarks[message] = None
    if message not in _remarked:
        _remarked.add(message)
        _logger.info("Thyme: %s", message)


def summary(failure: BaseException) -> str:
    return ": ".join([type(failure).__name__, *str(failure).strip().splitlines()[:1]])


def recorded() -> list[str]:
    return list(_recorded)

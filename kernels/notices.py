"""Fallbacks are never silent: each cause is logged once, and kept for the report."""

import logging

import torch

_logger = logging.getLogger("thyme")
_recorded: list[str] = []
_recent: dict[str, None] = {}  # an ordered set


@torch.compiler.assume_constant_result  # under torch.compile it runs while tracing, and breaks no graph
def notice(message: str) -> None:
    _recent[message] = None
    if message not in _recorded:
        _recorded.append(message)
        _logger.warning("Thyme: %s", message)


def summary(failure: BaseException) -> str:
    return ": ".join([type(failure).__name__, *str(failure).strip().splitlines()[:1]])


def recorded() -> list[str]:
    return list(_recorded)


def recent() -> list[str]:
    """What has happened since `forget_recent`, whether or not it was logged before."""
    return list(_recent)


def forget_recent() -> None:
    _recent.clear()

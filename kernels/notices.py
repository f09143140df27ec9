"""Fallbacks are never silent: each cause is logged once, and kept for the report."""

import logging

import torch

_logger = logging.getLogger("thyme")
_recorded: list[str] = []


@torch.compiler.assume_constant_result  # under torch.compile it runs while tracing, and breaks no graph
def notice(message: str) -> None:
    if message not in _recorded:
        _recorded.append(message)
        _logger.warning("Thyme: %s", message)


def recorded() -> list[str]:
    return list(_recorded)

"""The arithmetic that a block can run on, from the fastest to the closest, and how it moves along."""

import statistics

from ...kernels import attention
from ...kernels.attention.backend import ACCURATE
from ...kernels.notices import Journal
from ..blocks.context import BlockContext

LEVELS = ("sparse", "fast", "accurate", "exact")
_MOST_SPARSE = 0.75  # of the key blocks; with more, dense attention is as fast


def move_dense_attention(context: BlockContext) -> str:
    """To the next level that rounds differently on this card. Like every level after the first, it is dense."""
    later = LEVELS[LEVELS.index(context.precision) + 1 :]
    level = next(each for each in later if each != "accurate" or _accurate_differs(context))
    context.may_be_sparse = False
    if level == "exact":
        context.attention_backend = level
    else:
        context.precision = level
    return level


def larger_shares(shares: list[float], errors: list[float], budget: float, keep: float) -> list[float] | None:
    """Each head's least share of key blocks, so that those over the budget come within it; None if that is dense.

    A head's error falls at least as its share grows. The aim is well under the budget, as later steps will differ.
    """
    heads = list(zip(shares, errors, strict=True))
    wanted = [max(share, keep / 2) * 1.5 * error / budget if error > budget else 0 for share, error in heads]
    wanted = [1 if share > _MOST_SPARSE else share for share in wanted]
    stuck = any(error > budget and share > 0.999 for share, error in heads)
    return None if stuck or statistics.mean(map(max, shares, wanted)) > _MOST_SPARSE else wanted


def _accurate_differs(context: BlockContext) -> bool:
    if (call := context.dense_call) is None:  # it was sparse, so try
        return True
    if ACCURATE in call.needs:  # as with a mask
        return False
    with Journal(quiet=True).open():  # asking is not running
        fast = attention.dispatcher.choose(context.attention_backend, call)
        accurate = attention.dispatcher.choose(context.attention_backend, call._replace(needs=(*call.needs, ACCURATE)))
    return accurate is not attention.EXACT and accurate.arithmetic("accurate") != fast.arithmetic("fast")

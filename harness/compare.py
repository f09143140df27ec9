"""The one measure of closeness used throughout: cosine similarity hides errors of scale."""

from torch import Tensor


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Relative L2 error."""
    expected = expected.float()
    return ((result.float() - expected).norm() / expected.norm()).item()

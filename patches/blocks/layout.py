"""What the tokens of a sequence are."""

from typing import NamedTuple


class Layout(NamedTuple):
    segments: tuple[tuple[str, int, int], ...]  # each one's kind, start and stop; a kind may come several times
    dense: int = 0  # so many first tokens are never sparse

    @classmethod
    def plain(cls, tokens: int) -> "Layout":
        return cls((("", 0, tokens),))

    @classmethod
    def ending_in_video(cls, segments: tuple[tuple[str, int, int], ...]) -> "Layout":
        """All but the last segment stay dense."""
        return cls(segments, segments[-1][1])

    @property
    def tokens(self) -> int:
        return self.segments[-1][2]


# For a model that mixes kinds of tokens, and has not said how. Nothing in it is sparse.
UNKNOWN = Layout((("", 0, -1),))

"""`keep_exact`: patterns as people type them, or paste them from a checkpoint or a LoRA."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

_SEPARATOR = re.compile(r"[\n\r;，]|,(?![^\[\n]*\])")  # noqa: RUF001  # a comma inside [0,1] belongs to its pattern
_CHECKPOINT_AFFIXES = re.compile(r"^(model\.)?diffusion_model\.|\.(weight|bias)$")
_EXAMPLES = 12


def matching_layers(text: str, layers: Sequence[str], examples: Sequence[str]) -> set[str]:
    """A pattern matches whole parts of a dotted name, so blocks.1 is not blocks.10. It may hold *, ? and [0-3]."""
    matched: set[str] = set()
    for typed in _SEPARATOR.split(text):
        pattern = _CHECKPOINT_AFFIXES.sub("", typed.strip().strip("\"'`").strip().lower()).strip(".")
        if not pattern:
            continue
        found = {name for name in layers if fnmatchcase(f".{name.lower()}.", f"*.{pattern}.*")}
        if not found:
            raise ValueError(
                f"keep_exact: {typed.strip()!r} matches no layer. A pattern is one or more whole parts of a name, "
                f"and may hold * and ?. This model's layers run from {', '.join(examples[:_EXAMPLES])} "
                f"to {examples[-1]}."
            )
        matched |= found
    return matched

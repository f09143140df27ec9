"""Makes a save node run again once its file is deleted, though ComfyUI would show its last result."""

import weakref
from pathlib import Path

from ..settings import Patcher
from .checkpoint import Saved, save_int8

_paths: list[Path] = []
_losses = 0
# By model and prefix: the result, and the count of losses when it was last given.
_results: "weakref.WeakKeyDictionary[Patcher, dict[str, tuple[Saved, int]]]" = weakref.WeakKeyDictionary()


def losses() -> int:
    """How many saved files have gone so far. ComfyUI asks before it has the model, so one count serves all nodes."""
    global _losses
    present = [path for path in _paths if path.is_file()]
    _losses, _paths[:] = _losses + len(_paths) - len(present), present
    return _losses


def save(model: Patcher, filename_prefix: str) -> str:
    """What to tell the user. A node that runs only because another's file has gone keeps its own."""
    results = _results.setdefault(model, {})
    saved, given_at = results.get(filename_prefix, (None, _losses))
    if saved is None or given_at == _losses or not any(path is saved.path for path in _paths):
        saved = save_int8(model, filename_prefix)
        _paths.extend([saved.path] if saved.path else [])
    results[filename_prefix] = saved, _losses
    return saved.text

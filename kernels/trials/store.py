"""Keeps results in the kernel cache, under a name that changes with all that they depend on."""

import functools
import hashlib
import json
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from ..jit import SOURCE_DIR, cache, driver
from .result import TrialResult, TrialResults
from .spec import Trial


def read(trial: Trial) -> TrialResults | None:
    stored = cache.read(_name(trial))
    return None if stored is None else {name: TrialResult(*fields) for name, fields in json.loads(stored).items()}


def write(trial: Trial, results: TrialResults) -> None:
    cache.write(_name(trial), json.dumps(results).encode())


def clear() -> None:
    cache.remove("*.results")


def _name(trial: Trial) -> str:
    spec, card, backends = trial
    subject = type(spec).__name__, spec.call[1:], spec.ladder  # two cards of one kind share their results
    candidates = [(backend.name, [_installation(package) for package in backend.packages]) for backend in backends]
    software = driver.version() if card.kind == "cuda" else None, torch.__version__, _own_sources()
    return hashlib.sha256(repr((subject, card, candidates, software)).encode()).hexdigest()[:32] + ".results"


@functools.cache
def _own_sources() -> str:
    """Stands for Thyme's version, which an update by git need not change."""
    paths = [*SOURCE_DIR.glob("*.cu*"), *(SOURCE_DIR.parent / "kernels").rglob("*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def _installation(package: str) -> tuple[str, int] | None:
    """Where and when it was installed, without importing it: many different builds share one version number."""
    spec = PathFinder.find_spec(package)
    return (spec.origin, Path(spec.origin).stat().st_mtime_ns) if spec and spec.origin else None

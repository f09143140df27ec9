"""The parent's side of a trial. A backend that kills or hangs the child costs itself, and another child goes on."""

import contextlib
import inspect
import json
import logging
import pickle
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import IO, Any

import torch

from ..backend import Backend
from ..notices import notice
from .result import TrialResult, TrialResults
from .runner import MARK
from .spec import Trial

Progress = Callable[[float], None]  # takes the share that is done; it may raise, to interrupt

SETUP_SECONDS = 300.0  # for importing PyTorch from a cold disk, and compiling
_POLL_SECONDS = 0.2
_NAMES_AN_ERROR = re.compile(r"error(: |$)", re.IGNORECASE)  # unlike the frames of a C++ stack trace


def supervise(trials: Sequence[Trial], progress: Progress | None) -> list[TrialResults]:
    logging.getLogger("thyme").info("Thyme: checking and timing kernels on %s; this is done once", trials[0].card.name)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    hearing = _Hearing(trials, progress)
    while request := hearing.request():
        hearing.blame(run_child(request, hearing))
    if hearing.disturbance is None:
        return hearing.results
    notice(
        f"{hearing.disturbance} while kernels were timed, so they will be timed again at the next start; to do so "
        "now, close other programs that use the card, and turn on measure_again in Thyme Backend Selector"
    )
    return [{name: result._replace(disturbed=True) for name, result in found.items()} for found in hearing.results]


class _Hearing:
    def __init__(self, trials: Sequence[Trial], progress: Progress | None) -> None:
        self.trials, self.progress = trials, progress
        self.results: list[TrialResults] = [{} for _ in trials]
        self.number, self.share_done, self.patience = 0, 0.0, SETUP_SECONDS
        self.suspect: Backend | None = None  # the backend that the child is running, in trial `number`
        self.disturbance: str | None = None

    def request(self) -> bytes | None:
        """What has no result yet. Backends are pickled apart, so that one that does not import costs only itself."""
        self.suspect, self.patience = None, SETUP_SECONDS
        pending = []
        for number, (spec, card, backends) in enumerate(self.trials):
            if pickled := {each.name: pickle.dumps(each) for each in backends if each.name not in self.results[number]}:
                pending.append((number, spec, card, pickled))
        return pickle.dumps(pending) if pending else None

    def hear(self, kind: str, number: int, name: str | None, content: Any) -> None:
        if kind == "disturbed":
            self.disturbance = content
            return
        if kind == "result" and name is not None:
            self.results[number][name] = TrialResult(*content)
            return
        self.number, self.share_done = number, (number + content) / len(self.trials)
        self.suspect = next((each for each in self.trials[number].backends if each.name == name), None)
        self.patience = SETUP_SECONDS if self.suspect is None else self.suspect.patience

    def tick(self) -> None:
        if self.progress is not None:
            self.progress(self.share_done)

    def blame(self, mishap: str) -> None:
        """Fills in missing results. A backend that took a child down is not launched for the trials that are left."""
        if self.suspect is None:
            cause = f"it could not be checked, as the process for that {mishap}; free some VRAM, and run again"
            result = TrialResult(cause, failed=True, lasting=False)
        else:
            result = TrialResult(f"its trial {mishap}; {self.suspect.cure}", failed=True)
            result = self.results[self.number].get(self.suspect.name, result)
        for trial, results in zip(self.trials, self.results, strict=True):
            for backend in trial.backends:
                if self.suspect in (None, backend):
                    results.setdefault(backend.name, result)


def run_child(request: bytes, hearing: _Hearing) -> str:
    """How it ended, which matters only if it left a backend without a result."""
    try:
        child = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("child.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        return f"did not start ({error.strerror})"
    assert child.stdin is not None
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_relay, args=(child.stdout, lines), daemon=True).start()
    try:
        with contextlib.suppress(OSError), child.stdin:  # a child that is dead already says why in its output
            pack = __name__.removesuffix(".kernels.trials.supervisor")
            pickle.dump((pack, sys.path, _folders_of_modules(), request), child.stdin)
        last_words = _listen(lines, hearing)
        if last_words is None:
            return f"hung for {hearing.patience:g} s"
        status = child.wait()  # Windows' are known in hexadecimal
        return f"crashed with status {hex(status) if status > 255 else status}" + (
            f" ({last_words})" if last_words else ""
        )
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot die
            child.wait(10)


def _folders_of_modules() -> dict[str, str]:
    """Where this process found each top-level module. Reading an attribute would wake a lazy one."""
    specs = (
        inspect.getattr_static(each, "__spec__", None) for name, each in sys.modules.copy().items() if "." not in name
    )
    return {
        spec.name: str(Path(spec.origin).parents[spec.submodule_search_locations is not None])
        for spec in specs
        if isinstance(spec, ModuleSpec) and spec.has_location and spec.origin and "." not in spec.name
    }


def _relay(output: IO[bytes], lines: "queue.SimpleQueue[bytes]") -> None:
    with output:
        for line in output:
            lines.put(line)
    lines.put(b"")


def _listen(lines: "queue.SimpleQueue[bytes]", hearing: _Hearing) -> str | None:
    """The last thing that the child printed of its own, or None if it fell silent."""
    last_words, heard = "", time.monotonic()
    while time.monotonic() - heard < hearing.patience:
        hearing.tick()
        try:
            line = lines.get(timeout=_POLL_SECONDS).decode(errors="replace")
        except queue.Empty:
            continue
        if not line:
            return last_words
        if line.startswith(MARK):
            hearing.hear(*json.loads(line.removeprefix(MARK)))
            last_words, heard = "", time.monotonic()
        elif _NAMES_AN_ERROR.search(line) or (line.strip() and not _NAMES_AN_ERROR.search(last_words)):
            last_words = line.strip()[:200]
    return None

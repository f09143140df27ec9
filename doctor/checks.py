"""The trials that a Wan or H3 workflow would hold, and what came of them."""

import sys
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from ..kernels import attention, convolution, linear, requantize, sparse, trials
from ..kernels.attention.backend import PRECISIONS
from ..kernels.backend import HALF_DTYPES, Call
from ..kernels.dispatch import Dispatcher, hold_trials
from ..kernels.linear.operands import GROUP
from ..kernels.privacy import without_folders
from ..kernels.trials import Trial, TrialResult
from ..kernels.trials.spec import Ladder
from ..kernels.trials.supervisor import Progress


@dataclass(frozen=True)
class Result:
    cause: str | None
    failed: bool
    error: float | None
    speedup: float | None  # over exact, at the largest size
    microseconds: list[float]  # at each rung of the ladder

    def __str__(self) -> str:
        if self.cause is not None:
            return f"FAILED: {self.cause}"
        return f"error {self.error:.4f}" + (f", {self.speedup:.2f} times as fast as exact" if self.speedup else "")


@dataclass(frozen=True)
class Outcome:
    operation: str
    subject: str
    chosen: str  # at the largest size
    ladder: Ladder
    results: dict[str, Result]

    def __str__(self) -> str:
        launched = {name: result for name, result in self.results.items() if result.failed or result.cause is None}
        title = f"{self.operation}, {self.subject}: at large sizes, auto takes {self.chosen}"
        return "\n".join([title, *(f"  {name:16} {result}" for name, result in launched.items())])


def outcomes(device: torch.device) -> list[Outcome]:
    subjects: list[tuple[Dispatcher[Any], str, Call]] = [
        (attention.dispatcher, f"{dtype}, {precision}", attention.call_of(device, dtype, 128, precision))
        for dtype, precision in product(HALF_DTYPES, PRECISIONS)
    ]
    subjects += [(linear.dispatcher, str(dtype), Call(device, dtype, GROUP)) for dtype in HALF_DTYPES]
    half = torch.bfloat16  # H3's, and that of Wan's VAEs
    subjects.append((sparse.dispatcher, f"{half}, fast", attention.call_of(device, half, 128, "fast")))
    subjects += [
        (convolution.dispatcher, f"{half}, {each}", convolution.call_of(device, half, 512, 512, each == "fast"))
        for each in PRECISIONS
    ]
    subjects.append((requantize.dispatcher, "GGUF, W4A8 and merged adapters", requantize.call_of(device)))
    wanted = [dispatcher.trial("auto", call) for dispatcher, _, call in subjects]
    hold_trials(wanted, _announce)
    return [_outcome(*subject, trial) for subject, trial in zip(subjects, wanted, strict=True) if trial is not None]


def _announce() -> Progress:
    print("Checking and timing the kernels on this card. This takes about a minute, once.", file=sys.stderr)
    return lambda share: print(f"{share:4.0%}", end="\r", file=sys.stderr) if sys.stderr.isatty() else None


def _outcome(dispatcher: Dispatcher[Any], subject: str, call: Call, trial: Trial) -> Outcome:
    found = trials.results(trial)
    results = {backend.name: _result(found[backend.name], found.get("exact")) for backend in trial.backends}
    chosen = dispatcher.decide("auto", call).chosen
    return Outcome(dispatcher.operation, subject.removeprefix("torch."), chosen, trial.spec.ladder, results)


def _result(result: TrialResult, exact: TrialResult | None) -> Result:
    if result.cause is not None:
        return Result(without_folders(result.cause), result.failed, None, None, [])
    speedup = exact.seconds[-1] / result.seconds[-1] if exact and exact.seconds else None
    return Result(None, False, result.error, speedup, [round(each * 1e6, 1) for each in result.seconds])

"""Checks several ways to compute one thing, then times them in turns, so that all meet the same clocks and heat."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.measure import GPU, timed, weighed

from .report import Figures, Report

# A kernel's rate depends on what ran just before it, so as many turns go backward as forward.
ROUNDS = 6
SLOW_ROUNDS, SLOW_MS = 4, 60.0
SAMPLE_MS = 10.0  # short calls are timed in a row, as a model queues them

# Row names and their backends. Without a GPU, `reference` stands in, so that the benchmark itself can be tried.
OURS = {"thyme": "thyme", "thyme-mma": "thyme-mma"} if GPU else {"thyme": "reference"}
AUTO = "thyme-auto"  # goes just before `thyme`, so that the two swap places in every other turn

Call = Callable[[], Any]


def contest(
    report: Report,
    calls: Mapping[str, Call],
    check: Callable[[str, Any], Figures],
    *,
    against: Sequence[str],
    rate: tuple[str, float] | None = None,
    less: Mapping[str, Call] | None = None,
) -> None:
    """Adds a row for each call, with Thyme's speed-up over each peer in `against`.

    `check` turns a row's name and result into figures. `rate` is a unit and the work of one call, in units of 1e12.
    `less` gives, for a call that does more than is compared, the part whose time is taken off.
    """
    checked = {name: report.attempt(name, functools.partial(_inspect, name, calls[name], check)) for name in calls}
    entrants = {name: found for name, found in checked.items() if found}
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    slow = any(ms > SLOW_MS for _, ms in entrants.values())
    for turn in range(SLOW_ROUNDS if slow else ROUNDS):
        for name in list(samples)[:: -1 if turn % 2 else 1]:
            repeats = max(1, round(SAMPLE_MS / entrants[name][1])) if GPU else 1
            if ms := report.attempt(name, functools.partial(_time, calls[name], repeats, (less or {}).get(name))):
                samples[name].append(ms)
            else:
                del samples[name]
    medians = {name: statistics.median(times) for name, times in samples.items()}
    for name, ms in medians.items():
        speed = {rate[0]: rate[1] / ms * 1000} if rate else {}
        ratios = {f"vs_{peer}": medians[peer] / ms for peer in against if peer in medians and name.startswith("thyme")}
        if name == AUTO:
            right = [each for each, (figures, _) in entrants.items() if figures.get("right", True) and each in medians]
            ratios["vs_fastest"] = min(medians[each] for each in right) / ms
        report.add(name, ms=ms, **speed, **entrants[name][0], **ratios, details={"samples_ms": samples[name]})


def _inspect(name: str, call: Call, check: Callable[[str, Any], Figures]) -> tuple[Figures, float]:
    figures = check(name, call())
    (_, ms), peak_mib = weighed(lambda: timed(call))
    return {"peak_mib": peak_mib, **figures}, ms


def _time(call: Call, repeats: int, less: Call | None = None) -> float:
    def repeat() -> None:
        for _ in range(repeats):
            call()

    return timed(repeat)[1] / repeats - (_time(less, repeats) if less else 0)

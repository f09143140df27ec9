"""The report's first line, and what it says of the run's time."""

import time

from ...kernels.cards import Card
from .clock import Timing
from .record import INT8, Record, current_prompt


def verdict(record: Record, card: Card) -> str:
    timing, old = record.timing, "Old result, from an earlier run. " * (record.prompt != current_prompt())
    if not timing.steps:
        return f"{old}Nothing ran: the sampler finished no step."
    stopped = f"Stopped after {timing.steps} of {timing.planned_steps} steps. " * (timing.steps < timing.planned_steps)
    ran, speed = _in_int8(record), f"{timing.seconds_a_step:.3g} s a step"
    if card.kind == "cpu":
        return f"{old}{stopped}No speed-up: this is a CPU. {speed}."
    if not ran:
        return f"{old}{stopped}No speed-up: nothing ran in INT8, for the reasons below. {speed}."
    return f"{old}{stopped}In INT8: {' and '.join(ran)}. {speed}."


def run_time(timing: Timing) -> str:
    ended = time.strftime("%H:%M:%S on %Y-%m-%d", time.localtime(timing.ended))
    return f"{timing.steps} step{'s' * (timing.steps != 1)} in {timing.seconds:.1f} s, ending at {ended}"


def _in_int8(record: Record) -> list[str]:
    blocks = sum(count for how, count in record.attention.items() if how.startswith(INT8))
    decided = (
        each.chosen for kind in ("attention", "sparse attention") for each in record.decisions.get(kind, {}).values()
    )
    ran = []
    if blocks or (not record.attention and set(decided) - {"exact", "dense"}):
        ran.append(f"attention in {blocks} of {record.attention.total()} blocks" if blocks else "attention")
        if sparse := record.attention[f"{INT8}, sparse"]:
            ran[0] += f" (sparse in {sparse}, for {record.timing.sparse_steps} of {record.timing.steps} steps)"
    return ran + [f"{record.layers[INT8]} of {record.layers.total()} linears"] * bool(record.layers[INT8])

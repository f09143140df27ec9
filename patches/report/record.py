"""Notes what a sampling run did, as it starts and ends. A record holds no tensor and no module."""

import weakref
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

import torch
from comfy_execution.utils import get_executing_context

from ...kernels.attention.backend import KEY_BIAS
from ...kernels.dispatch import Decisions
from ..blocks.context import BlockContext
from ..guard.guard import Finding
from ..models.replacement import BLOCK, LINEAR
from ..plan import Choice, Plan
from ..settings import Module, Patcher, settings_of
from .clock import Timing

INT8 = "INT8"


def current_prompt() -> str | None:
    context = get_executing_context()
    return context and context.prompt_id


@dataclass(frozen=True)
class Memory:
    """PyTorch's counters, in bytes. Its peak belongs to the whole process, and is not ours to reset."""

    held_before: int
    peak_before: int
    peak_after: int = 0
    sampled: int = 0  # the most that the guard saw inside a block; 0 if it sampled none

    @classmethod
    def before(cls, device: torch.device) -> "Memory | None":
        counted = device.type == "cuda"
        return cls(torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)) if counted else None

    def after(self, device: torch.device, sampled: int) -> "Memory":
        return Memory(self.held_before, self.peak_before, torch.cuda.max_memory_allocated(device), sampled)


@dataclass(frozen=True)
class Record:
    decisions: dict[str, Decisions]  # by operation
    blocks: Counter[str]
    attention: Counter[str]
    layers: Counter[str]
    weight_patches: Counter[str]
    fallbacks: list[str]
    remarks: list[str]
    memory: Memory | None  # None where PyTorch counts none
    compiled: bool
    findings: dict[str, dict[str, Finding]]  # by kind and block
    repeats: int  # forwards that the guard ran again
    timing: Timing
    prompt: str | None = field(default_factory=current_prompt)


_records: "weakref.WeakKeyDictionary[Patcher | Module, Record]" = weakref.WeakKeyDictionary()


def last_run(model: Patcher) -> Record | None:
    return _records.get(model) or _records.get(model.model)


def keep(model: Module, record: Record) -> None:
    """For a model whose modules are its own."""
    _records[model] = record


def keep_for_clones(model: Patcher, record: Record) -> None:
    """Other nodes may stand between Thyme's last one and the sampler, and the report may be wired to any of them."""
    settings = settings_of(model)
    while model is not None and settings_of(model) is settings:
        _records[model] = record
        model = model.parent


def count_blocks(plan: Plan, fell_back: Container[Choice]) -> Counter[str]:
    """A block counts at the lowest level that any of its calls took. The keys are worded to follow a number."""
    unfused = f"on {plan.config.host.name}'s forward, with {{}} streamed"
    levels = plan.levels(fell_back).values()
    return Counter("fused" if each == [BLOCK] else unfused.format(" and ".join(each) or "nothing") for each in levels)


def count_attention(plan: Plan) -> Counter[str]:
    """As the run ended. Where no block streamed its attention, the calls that the guard saw stand for the blocks."""
    ran = {name: context for name, context in plan.contexts.items() if context.dense_backend or context.was_sparse}
    if not ran.keys() & plan.blocks.keys():
        return Counter(map(_attention_of, ran.values()))
    return Counter(
        _attention_of(ran[name]) if name in ran else "left to the host's attention call" for name in plan.blocks
    )


def _attention_of(context: BlockContext) -> str:
    if context.was_sparse and context.may_be_sparse:
        return f"{INT8}, sparse"
    if context.attention_backend != context.config.settings.attention_backend:
        return "exact, by the guard"
    if context.dense_backend and context.dense_backend.name == "exact":
        return "exact"
    if context.dense_call and KEY_BIAS in context.dense_call.needs:
        return f"{INT8}, with a mask"
    return f"{INT8}, {context.precision}" + ", by the guard" * (context.precision != context.config.settings.precision)


def count_layers(plan: Plan, fell_back: Container[Choice], decisions: Decisions) -> Counter[str]:
    linears, host, counts = plan.config.settings.linears, plan.config.host, Counter[str]()
    theirs = {
        each.replacement.module for each in plan.choices if each.replacement.level == LINEAR and each in fell_back
    }
    exact_sizes = {call.size for (asked, call), each in decisions.items() if each.chosen == "exact" != asked}
    for name, layer in plan.layers.items():
        context = plan.contexts[plan.block_of[layer]]
        if linears and name in linears.exact:
            how = "exact, by keep_exact"
        elif layer in theirs or host.source_of(layer) in theirs:
            how = "with INT8 weights, on a forward that is not Thyme's"
        elif cause := host.why_not_int8(layer):
            how = cause
        elif context.linear_backend != plan.config.settings.linear_backend:
            how = "with INT8 weights and 16-bit inputs, by the guard"
        elif (layer.in_features, layer.out_features) in exact_sizes:
            how = "with INT8 weights and 16-bit inputs, for want of a faster kernel"
        else:
            how = INT8
        counts[how] += 1
    return counts

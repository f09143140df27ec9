"""A model's last sampling run, as text for a bug report. A new kind of finding is a new section."""

import math
import statistics
from collections import Counter
from typing import Any

import comfyui_version

from ...kernels import attention, linear
from ...kernels.advice import advice
from ...kernels.attention.backend import STREAMED
from ...kernels.backend import Backend, Call
from ...kernels.cards import Card, card_of
from ...kernels.dispatch import Decisions, Dispatcher
from ...kernels.privacy import without_folders
from ...kernels.versions import versions
from ..hosts import wan_wrapper
from ..settings import ATTENTION, KEY, LINEARS, Patcher, Settings, settings_of
from .record import Memory, Record, last_run

_NOT_PATCHED = "This model has passed through none of Thyme's nodes. Connect the model that the sampler gets."
_NOT_SAMPLED = "None yet. Connect the model that the sampler gets, and the sampler's output to passthrough."
_COMPILED = "The model is compiled: backends and fallbacks show only from forwards that are traced or watched."
_STREAMED = "A speed-up is of attention alone. The other backends' times include the block's norm and RoPE."


def report_on(model: Patcher) -> str:
    record = last_run(model)
    if model.get_attachment(KEY) is None:
        sections = {"Last run": [_NOT_PATCHED]}
    else:
        findings = {"Last run": [_NOT_SAMPLED]} if record is None else _findings(record, settings_of(model))
        sections = {"Model": _model(model), **findings}
    sections["Machine"] = _machine(card_of(model.load_device))
    paragraphs = ("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
    return without_folders("\n\n".join(paragraphs))


def error_plot(model: Patcher) -> list[dict[str, Any]]:
    """For each of attention and linears that the guard watched: its budget, and each block's worst error."""
    record, plots = last_run(model), []
    for kind, findings in record.findings.items() if record else ():
        blocks = [{"name": name, "error": each.worst, "moves": each.moves} for name, each in findings.items()]
        plots.append({"kind": kind, "budget": settings_of(model).budget(kind), "blocks": blocks})
    return [plot for plot in plots if plot["blocks"]]


def _guard(kind: str, record: Record, settings: Settings) -> list[str]:
    findings = record.findings[kind]
    if not findings:
        return [f"{kind}: {'nothing in 8 bits was watched' if settings.budget(kind) else 'off'}"]
    worst = max(findings, key=lambda block: findings[block].worst)
    median = statistics.median(each.worst for each in findings.values())
    moved = [f"{block} to {each.moves[-1]}" for block, each in findings.items() if each.moves]
    errors = f"{median:.3f} in the median of {len(findings)} blocks, and {findings[worst].worst:.3f} in {worst}"
    return [f"{kind}: error {errors}; the budget is {settings.budget(kind):g}; moved {', '.join(moved) or 'none'}"]


def _findings(record: Record, settings: Settings) -> dict[str, list[str]]:
    return {
        "Blocks": _counted(record.blocks),
        "Block linears": _counted(record.layers),
        "Weights with LoRAs or other patches": _counted(record.weight_patches),
        "Guard": [line for kind in (ATTENTION, LINEARS) for line in _guard(kind, record, settings)],
        "Notes": record.remarks,
        "Fallbacks": (record.fallbacks + [_COMPILED] * record.compiled) or ["none"],
        "Attention backend": _backends(
            attention.dispatcher, settings.attention_backend, record.decisions.get("attention", {})
        ),
        "Linear backend": _backends(linear.dispatcher, settings.linear_backend, record.decisions.get("linear", {})),
        "Peak memory": [] if record.memory is None else _memory(record.memory),
    }


def _model(model: Patcher) -> list[str]:
    settings = settings_of(model)
    precision = "off" if settings.precision is None else f"{settings.precision}, memory {settings.memory}"
    if wan_wrapper.owns(model):
        about = f"WanVideoWrapper's model in {_short(model.model['base_dtype'])}"
    else:
        vram = "dynamic" if model.is_dynamic() else "classic"
        about = f"{type(model.model).__name__} in {_short(model.model.get_dtype_inference())}, {vram} VRAM"
    return [
        about,
        f"INT8 attention: {precision}",
        f"INT8 linears: {'off' if settings.linears is None else 'on'}",
    ]


def _machine(card: Card) -> list[str]:
    installed = {"ComfyUI": comfyui_version.__version__, **versions()}
    name = f"{card.name}, sm{card.arch}" if card.arch else card.name
    return [
        name,
        *filter(None, [advice(card)]),
        *(f"{package} {version}" for package, version in installed.items() if version),
    ]


def _backends(dispatcher: Dispatcher[Any], requested: str, decisions: Decisions) -> list[str]:
    if not decisions:
        return ["none of Thyme's was called"]
    lines = dict.fromkeys(
        f"{decision.chosen} ran ({asked} was asked for): {_kind(call)}"
        + (
            f"; measured {decision.speedup:.2f} times as fast as exact"
            if decision.speedup and decision.chosen != "exact"
            else ""
        )
        for (asked, call), decision in decisions.items()
    )
    others: dict[str, list[str]] = {}
    for name, backend in dispatcher.backends.items():
        if all(name != decision.chosen for decision in decisions.values()):
            others.setdefault(_why_not(backend, requested, decisions), []).append(name)
    streamed = any(decision.speedup and call.size[3:] == (STREAMED,) for (_, call), decision in decisions.items())
    return [*lines, *(f"not {', '.join(names)}: {cause}" for cause, names in others.items()), *[_STREAMED] * streamed]


def _kind(call: Call) -> str:
    if len(call.size) == 2:
        shape = "{} inputs, {} outputs".format(*call.size)
    else:
        shape = "{1} heads of {0}, {2} queries, {3} keys".format(call.width, *call.size) if call.size else "any size"
    return ", ".join([_short(call.dtype), shape, *call.needs])


def _why_not(backend: Backend, requested: str, decisions: Decisions) -> str:
    """For the largest call that considered it, as that one matters most."""
    for key in sorted(decisions, key=lambda key: -math.prod(key[1].size[:3])):
        if cause := decisions[key].passed_over.get(backend.name):
            return cause
    return "it runs only when chosen by name" if requested == "auto" else f"the selector chose {requested}"


def _memory(memory: Memory) -> list[str]:
    known = memory.peak_after if memory.peak_after > memory.peak_before else memory.sampled
    if known:
        above, held = (known - memory.held_before) / 2**20, memory.held_before / 2**20
        figure = f"{above:,.0f} MiB above the {held:,.0f} MiB held as sampling began"
        figure += "" if known == memory.peak_after else ", as sampled inside a block"
    else:
        figure = f"not known, but no more than an earlier peak of {memory.peak_after / 2**20:,.0f} MiB"
    return [figure, "This is PyTorch's count, without the weights that dynamic VRAM holds."]


def _counted(counts: Counter[str]) -> list[str]:
    return [f"{count} {what}" for what, count in counts.most_common()]


def _short(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")

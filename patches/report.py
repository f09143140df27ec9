"""A model's last sampling run, as text for a bug report. A new kind of finding is a new section."""

from collections import Counter
from typing import Any

import comfyui_version

from ..doctor import machine
from ..doctor.privacy import without_folders
from ..kernels import attention, linear
from ..kernels.cards import Card, card_of
from ..kernels.dispatch import Backend, Call, Decision, Dispatcher
from .record import Memory, Record, last_run
from .settings import KEY, Patcher, Settings, settings_of

_NOT_PATCHED = "This model has passed through none of Thyme's nodes. Connect the model that the sampler gets."
_NOT_SAMPLED = "None yet. Connect the model that the sampler gets, and the sampler's output to passthrough."
_COMPILED = "The model is compiled: backends and fallbacks show only in the run that compiles it."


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


def _findings(record: Record, settings: Settings) -> dict[str, list[str]]:
    return {
        "Blocks": _counted(record.blocks),
        "Block linears": _counted(record.layers),
        "Weights with LoRAs or other patches": _counted(record.weight_patches),
        "Fallbacks": (record.fallbacks + [_COMPILED] * record.compiled) or ["none"],
        "Attention backend": _backends(attention.dispatcher, settings.attention_backend, record.attention),
        "Linear backend": _backends(linear.dispatcher, settings.linear_backend, record.linear),
        "Peak memory": [] if record.memory is None else _memory(record.memory),
    }


def _model(model: Patcher) -> list[str]:
    settings = settings_of(model)
    precision = "off" if settings.precision is None else f"{settings.precision}, memory {settings.memory}"
    vram = "dynamic" if model.is_dynamic() else "classic"
    return [
        f"{type(model.model).__name__} in {_short(model.model.get_dtype_inference())}, {vram} VRAM",
        f"INT8 attention: {precision}",
        f"INT8 linears: {'off' if settings.linears is None else 'on'}",
    ]


def _machine(card: Card) -> list[str]:
    versions = {"ComfyUI": comfyui_version.__version__, **machine.versions()}
    name = f"{card.name}, sm{card.arch}" if card.arch else card.name
    return [name, *(f"{package} {version}" for package, version in versions.items() if version)]


def _backends(dispatcher: Dispatcher[Any], requested: str, decisions: dict[Call, Decision]) -> list[str]:
    if not decisions:
        return ["none of Thyme's was called"]
    calls: dict[str, list[str]] = {}
    for call, decision in decisions.items():
        calls.setdefault(decision.chosen, []).append(
            ", ".join([f"{_short(call.dtype)} width {call.width}", *call.needs])
        )
    lines = [f"{name} ran ({requested} was asked for): {'; '.join(kinds)}" for name, kinds in calls.items()]
    others: dict[str, list[str]] = {}
    for name, backend in dispatcher.backends.items():
        if name not in calls:
            others.setdefault(_why_not(backend, requested, decisions), []).append(name)
    return lines + [f"not {', '.join(names)}: {cause}" for cause, names in others.items()]


def _why_not(backend: Backend, requested: str, decisions: dict[Call, Decision]) -> str:
    causes = (each.passed_over[backend.name] for each in decisions.values() if backend.name in each.passed_over)
    if tried := "; ".join(dict.fromkeys(causes)):
        return tried
    if requested != "auto":
        return f"the selector chose {requested}"
    if not backend.automatic:
        return "it runs only when chosen by name"
    # Asking whether it is available would import another package, only to report on it.
    return backend.support.rules_out_card(card_of(next(iter(decisions)).device)) or "auto prefers the one that ran"


def _memory(memory: Memory) -> list[str]:
    peak, held = memory.peak_after / 2**20, memory.held_before / 2**20
    if memory.peak_after > memory.peak_before:
        figure = f"{peak - held:,.0f} MiB above the {held:,.0f} MiB held as sampling began"
    else:
        figure = f"not known, but no more than an earlier peak of {peak:,.0f} MiB"
    return [figure, "This is PyTorch's count, without the weights that dynamic VRAM holds."]


def _counted(counts: Counter[str]) -> list[str]:
    return [f"{count} {what}" for what, count in counts.most_common()]


def _short(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")

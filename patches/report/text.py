"""A model's last sampling run, as text for a bug report. A new kind of finding is a new section."""

import math
import statistics
from collections import Counter
from pathlib import PureWindowsPath
from typing import Any

import comfyui_version

from ...kernels import attention, linear, sparse
from ...kernels.advice import advice
from ...kernels.attention.backend import STREAMED
from ...kernels.backend import Backend, Call
from ...kernels.cards import Card, card_of
from ...kernels.decision import family, telling
from ...kernels.dispatch import Decisions, Dispatcher
from ...kernels.privacy import without_folders
from ...kernels.versions import versions
from ..hosts import wan_wrapper
from ..models import family_of
from ..models.wan.body import title
from ..settings import ATTENTION, KEY, LINEARS, SPARSE, Patcher, Settings, settings_of
from .record import Memory, Record, last_run
from .verdict import run_time, verdict

_NOT_PATCHED = "This model has passed through none of Thyme's nodes. Connect the model that the sampler gets."
_NOT_SAMPLED = "None yet. Connect the model that the sampler gets, and the sampler's output to passthrough."
_COMPILED = (
    "The model is compiled: backends and fallbacks show only from forwards that are traced, or that the guard watches."
)
_STREAMED = "A speed-up is of attention alone. The other backends' times include the block's norm and RoPE."


def report_on(model: Patcher) -> str:
    record, card = last_run(model), card_of(model.load_device)
    if model.get_attachment(KEY) is None:
        first, sections = "Not patched: Thyme has no effect on this model.", {"Last run": [_NOT_PATCHED]}
    elif record is None:
        first, sections = "No run yet.", {"Last run": [_NOT_SAMPLED], "Model": _model(model)}
    else:
        first, sections = verdict(record, card), {"Last run": [run_time(record.timing)], "Model": _model(model)}
        sections |= _findings(record, settings_of(model)) if record.timing.steps else {}
    return as_text(first, sections | {"Machine": machine(card)})


def as_text(first: str, sections: dict[str, list[str]]) -> str:
    paragraphs = ("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
    return without_folders("\n\n".join([first, *paragraphs]))


def error_plot(model: Patcher) -> list[dict[str, Any]]:
    """For each kind that the guard watched: its budget, and each block's worst error and any share of key blocks."""
    record, plots = last_run(model), []
    for kind, findings in record.findings.items() if record else ():
        blocks = [
            {"name": name, "error": each.worst, "moves": each.moves}
            | ({} if each.kept is None else {"kept": each.kept})
            for name, each in findings.items()
        ]
        plots.append({"kind": kind, "budget": settings_of(model).budget(kind), "blocks": blocks})
    return [plot for plot in plots if plot["blocks"]]


def _guard(record: Record, settings: Settings) -> list[str]:
    lines = []
    for kind in (ATTENTION, *[SPARSE] * bool(settings.sparse), LINEARS):
        if not (findings := record.findings[kind]):
            lines.append(f"{kind}: {'none ran in 8 bits while it watched' if settings.budget(kind) else 'off'}")
            continue
        worst = max(findings, key=lambda block: findings[block].worst)
        median = statistics.median(each.worst for each in findings.values())
        moved = ", ".join(f"{block} to {each.moves[-1]}" for block, each in findings.items() if each.moves) or "none"
        errors = f"{median:.3f} in the median of {len(findings)} blocks, and {findings[worst].worst:.3f} in {worst}"
        lines.append(f"{kind}: error {errors}; the budget is {settings.budget(kind):g}; moved {moved}")
        if shares := [each.kept for each in findings.values() if each.kept is not None]:
            lines.append(
                f"{kind}: kept {statistics.mean(shares):.0%} of the key blocks, "
                f"{min(shares):.0%} to {max(shares):.0%} by block"
            )
    return lines + [f"forwards that were run again after a move: {record.repeats}"] * bool(record.repeats)


def _findings(record: Record, settings: Settings) -> dict[str, list[str]]:
    return {
        "Blocks": _counted(record.blocks),
        "Block attention": _counted(record.attention),
        "Block linears": _counted(record.layers),
        "Weights with LoRAs or other patches": _counted(record.weight_patches),
        "Guard": _guard(record, settings),
        "Notes": record.remarks,
        "Fallbacks": (record.fallbacks + [_COMPILED] * record.compiled) or ["none"],
        "Attention backend": _backends(
            attention.dispatcher, settings.attention_backend, record.decisions.get("attention", {})
        ),
        "Sparse attention backend": _backends(
            sparse.dispatcher, settings.sparse_backend, record.decisions.get("sparse attention", {})
        )
        * bool(settings.sparse),
        "Linear backend": _backends(linear.dispatcher, settings.linear_backend, record.decisions.get("linear", {})),
        "Peak memory": [] if record.memory is None else _memory(record.memory),
    }


def model_name(model: Patcher) -> str:
    if wan_wrapper.owns(model):
        return f"{title(model.model.diffusion_model)} in WanVideoWrapper, {_short(model.model['base_dtype'])}"
    network = model.model.diffusion_model
    name = family_of(network).title(network) or type(model.model.model_config).__name__
    _, (path, *_), *_ = getattr(model, "cached_patcher_init", None) or (None, [None])
    file = f" ({PureWindowsPath(path).name})" if isinstance(path, str) else ""  # which knows both separators
    vram = "dynamic" if model.is_dynamic() else "classic"
    return f"{name}{file}, {_short(model.model.get_dtype_inference())}, {vram} VRAM"


def _model(model: Patcher) -> list[str]:
    settings = settings_of(model)
    precision = "off" if settings.precision is None else f"{settings.precision}, memory {settings.memory}"
    lines = [
        model_name(model),
        f"INT8 attention: {precision}",
        f"INT8 linears: {'off' if settings.linears is None else 'on'}",
    ]
    if asked := settings.sparse:
        lines.append(
            f"Sparse attention: keep {asked.keep:g}, "
            f"from {asked.start_percent:.0%} to {asked.end_percent:.0%} of the schedule"
        )
    return lines


def kernels_of(name: str) -> str:
    """A backend as the selector's menu has it, and which of its kernels."""
    _, *variant = name.split("-")
    return f"{family(name)} ({', '.join(variant)})" if variant else name


def machine(card: Card) -> list[str]:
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
        f"{kernels_of(decision.chosen)} ran ({asked} was asked for): {_kind(call)}"
        + (
            f"; measured {decision.speedup:.2f} times as fast as exact"
            if decision.speedup and decision.chosen != "exact"
            else ""
        )
        for (asked, call), decision in decisions.items()
    )
    ran = {family(decision.chosen) for decision in decisions.values()}
    causes = {name: _why_not(each, requested, decisions) for name, each in dispatcher.backends.items()}
    others: dict[str, list[str]] = {}
    for name, found in telling(causes).items():
        if name not in ran:
            others.setdefault(found[0], []).append(name)
    streamed = any(
        decision.speedup and call.size[3:] == (STREAMED,) and dispatcher is attention.dispatcher
        for (_, call), decision in decisions.items()
    )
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

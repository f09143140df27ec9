"""For each block, what runs and why. Installing, the memory estimate and the report all read this."""

import functools
import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import torch

from .blocks.context import BlockContext, Config
from .hosts import parity
from .hosts.foreign import Inspector, Watch, pack_of
from .models.family import Family
from .models.norms import Norms
from .models.replacement import ATTENTION, BLOCK, MLP, CalledMlp, LinearForward, MlpForward, Relay, Replacement
from .models.transformer import module_names
from .settings import Module, Options

_NEEDS = {"attn1_patch": "needs whole Q and K"}


class Choice:
    """One forward of ours, and the one place that decides whether it runs or the host's code does."""

    def __init__(self, replacement: Replacement, block: str, inspector: Inspector, passed: set[type] | None) -> None:
        self.replacement, self.block = replacement, block
        self.host, parts = replacement.context.host, replacement.bypassed()
        sources = list(filter(None, map(self.host.source_of, parts)))
        self.patched_by = inspector.watch(replacement.module, replacement.method, parts + sources)
        self.fell_back = False  # in any call so far
        self.hidden: str | None = None  # a pack whose patches a compiled forward would not show
        self.barred = _why_barred(replacement, inspector, self.patched_by, passed)
        self.subject = f"{type(replacement.module).__name__} runs {self.host.name}'s own {replacement.method}"
        self.traceable = all(map(self.host.is_traceable, parts))
        self.names, _ = _parameters(replacement.hosts_method)
        self.known, self.knows_any = _parameters(type(replacement).forward)
        if replacement.arguments:
            self.known, self.knows_any = (*self.known, *replacement.arguments), False
        forwards = {type(part).forward for part in (replacement.module, *parts)} if replacement.reimplements else ()
        self.skipped_patches = {kind for each in forwards for kind in _patch_kinds(each)} - {*replacement.patches}

    def why_not(self, options: Options, traced: bool) -> str | None:
        if self.barred:
            return self.barred
        if pack := self.patched_by():
            return f"{pack} has patched inside it"
        if traced and self.hidden:
            return f"torch.compile hides whether {self.hidden} patches it"
        if self.replacement.level in (BLOCK, ATTENTION) and (pack := self.host.foreign_attention(options)):
            return f"the attention of {pack} needs whole Q and K"
        if kind := next(filter(options.get("patches", {}).get, self.skipped_patches), None):
            pack = "another pack" if torch.compiler.is_compiling() else pack_of(options["patches"][kind][0])
            return f"the {kind} of {pack} {_NEEDS.get(kind, 'is a kind of patch that Thyme does not know')}"
        return "torch.compile cannot trace Thyme's with these weights" if traced and not self.traceable else None

    def for_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str | None, Any, dict[str, Any]]:
        """Why not, if not; the first argument; and the others by name."""
        call = dict(zip(self.names[1:], args[1:], strict=False)) | kwargs
        x = args[0] if args else call.pop(next(iter(self.names), ""), None)
        cause = self.why_not(call.get("transformer_options") or {}, torch.compiler.is_compiling())
        if x is None or len(args) > max(len(self.names), 1) or not (self.knows_any or {*call} <= {*self.known}):
            cause = cause or "it was given an argument that Thyme does not know"
        return cause or self.replacement.declines(x, call), x, call


@dataclass(frozen=True)
class Plan:
    config: Config
    network: Module
    family: Family
    inspector: Inspector
    blocks: dict[str, Module]
    block_of: dict[Module, str]  # for each of their parts
    layers: dict[str, Module]  # the linears that were asked for in INT8
    contexts: dict[str, BlockContext]  # each block has its own, so that the guard can move it alone
    choices: list[Choice]
    notes: list[str]  # of what has no forward of ours at all

    def levels(self, fell_back: Container[Choice]) -> dict[str, list[str]]:
        """For each block, [BLOCK] if it is fused, and else which of ATTENTION and MLP are streamed."""
        levels: dict[str, list[str]] = {name: [] for name in self.blocks}
        for choice in self.choices:
            if choice not in fell_back and choice.replacement.level in (BLOCK, ATTENTION, MLP):
                levels[choice.block].append(choice.replacement.level)
        for choice in self.choices:  # a block that has several methods is fused only if all are
            if choice in fell_back and choice.replacement.level == BLOCK:
                levels[choice.block] = [each for each in levels[choice.block] if each != BLOCK]
        return {name: [BLOCK] if BLOCK in found else [*dict.fromkeys(found)] for name, found in levels.items()}

    def needs_little_memory(self, options: Options, traced: bool) -> bool:
        """A model that caches its keys has that cache for its memory, which the host's estimate leaves out."""
        if any(choice.replacement.makes_cache for choice in self.choices):
            return False
        levels = self.levels({choice for choice in self.choices if choice.why_not(options, traced)})
        return bool(levels) and all(found == [BLOCK] for found in levels.values())


def make_plan(network: Module, family: Family, config: Config, only_blocks: bool = False) -> Plan:
    """For the network as it stands, with other packs' patches on it. `only_blocks` suffices to judge its memory."""
    settings, host, names = config.settings, config.host, module_names(network)
    blocks = {names[block]: block for block in family.blocks(network)}
    block_of = {part: name for name, block in blocks.items() for part in block.modules()}
    inspector = Inspector(host.packages)
    loop = inspector.watch_methods([network], [name for name in family.loop_methods if hasattr(network, name)])
    calls = inspector.watch_methods([*blocks.values()], family.block_methods, hooks=True)
    config = replace(config, loop_patched_by=loop, blocks_patched_by=calls)
    contexts = {name: BlockContext(config) for name in blocks}
    wanted = set(settings.linears.layers if settings.linears and not only_blocks else ())
    layers = {name: part for part, name in names.items() if name in wanted and part in block_of}

    found: list[tuple[str, Replacement]] = []
    notes, passed = [], None
    for layer in filter(host.is_int8, layers.values()):
        found += [(block_of[layer], each) for each in _linear_forwards(layer, contexts[block_of[layer]])]
    if settings.precision or settings.linears:
        passed = parity.passing_forwards(family, network, config, inspector)
        for name, block in blocks.items():
            forwards = _best_of_each(family.block_forwards(network, block, contexts[name]), passed)
            found += [(name, forward) for forward in (*_called_mlps(forwards, passed), *forwards)]
            if settings.fuses_blocks and all(forward.level != BLOCK for forward in forwards):
                notes.append(f"{type(block).__name__} runs {host.name}'s own forward: Thyme does not fuse its kind")
        found += [("", forward) for forward in family.outer_forwards(network, BlockContext(config))]
    if settings.precision and type(family) is Family and not only_blocks:
        norms = Norms(config, inspector)
        found += [(name, each) for name, block in blocks.items() for each in norms.forwards(block, contexts[name])]

    found = [each for each in found if not only_blocks or each[1].level == BLOCK or each[1].makes_cache]
    choices = [Choice(forward, block, inspector, passed) for block, forward in found]
    return Plan(config, network, family, inspector, blocks, block_of, layers, contexts, choices, notes)


def _linear_forwards(layer: Module, context: BlockContext) -> list[Replacement]:
    if (source := context.host.source_of(layer)) is None:
        return [LinearForward(layer, context, layer)]
    return [Relay(layer, context, source), LinearForward(source, context, layer)]


def _best_of_each(forwards: list[Replacement], passed: set[type] | None) -> list[Replacement]:
    """Where the host's versions differ, a family has a forward for each, and the parity check picks."""
    best: dict[tuple[Module, str], Replacement] = {}
    for each in forwards:
        if (key := (each.module, each.method)) not in best or type(each) in (passed or ()):
            best[key] = each
    return list(best.values())


def _called_mlps(forwards: list[Replacement], passed: set[type] | None) -> list[Replacement]:
    mlps = [each.mlp for each in forwards if isinstance(each, MlpForward) and type(each) in (passed or ())]
    return [CalledMlp(mlp) for mlp in mlps if mlp.context.host.source_of(mlp.linears[-1]) and len(mlp.linears) == 2]


def _why_barred(forward: Replacement, inspector: Inspector, patched_by: Watch, passed: set[type] | None) -> str | None:
    """What holds for the whole run."""
    if pack := inspector.watch_methods([forward.module], [forward.method])():
        return f"{pack} has replaced it"
    if cause := forward.why_unfit():
        return cause
    if not forward.reimplements or type(forward) in (passed or ()):
        return None
    if pack := patched_by():
        return f"{pack} has patched inside it"
    if passed is None:
        return f"this version of {forward.context.host.name} builds its blocks in a way that Thyme does not know"
    return "it no longer computes what Thyme's does"


@functools.lru_cache(maxsize=256)
def _parameters(method: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    """The names after `self`, and whether it takes any other."""
    spec = inspect.getfullargspec(inspect.unwrap(method))
    return tuple(spec.args[1:]), spec.varkw is not None


def _patch_kinds(forward: Callable[..., Any]) -> list[str]:
    """Those that a host's forward names. Nodes such as NAG set one on any model, though only some read it."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return [name for name in (code.co_consts if code else ()) if isinstance(name, str) and name.endswith("_patch")]

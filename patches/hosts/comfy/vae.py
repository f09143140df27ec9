"""ComfyUI's VAE with our encoder and decoder. Its own code still loads, batches and tiles, on a copy for each call."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy.sd
from torch import Tensor, nn

from ....kernels import convolution
from ....kernels.notices import Journal, notice
from ....kernels.tensors import check_choice
from ...models.vae import coders_of
from ...report.vae import VaeRecord, VaeRun
from ...vae.coder import Coder, Estimate, UnknownLayerError, with_attributes
from ...vae.context import unchanged
from .. import vae_parity
from ..foreign import Inspector
from .formats import is_convrot
from .vae_call import HOST, UnknownArgumentError, VaeCall

Vae = Any
VAE_PRECISIONS = ("accurate", "fast")
VAE_BACKENDS = ("auto", "thyme", "exact", "reference")
_KEY = "thyme_patch"
_ENTRIES = ("encode", "decode", "encode_tiled", "decode_tiled")
_PIXEL_CONVERSIONS = {"encode": "process_input", "decode": "process_output"}


@dataclass
class Patch:
    kind: type  # the VAE's class before
    estimates: dict[str, Estimate]  # and its own, by method
    record: VaeRecord
    inspector: Inspector = field(default_factory=lambda: Inspector(HOST.packages))
    parity: dict[type, bool] = field(default_factory=dict)


def patch_vae(vae: Vae, precision: str, backend: str = "auto") -> Vae:
    check_choice("precision", precision, VAE_PRECISIONS)
    check_choice("backend", backend, VAE_BACKENDS)
    coders = coders_of(getattr(vae, "first_stage_model", None)) if isinstance(vae, comfy.sd.VAE) else {}
    if not coders:
        notice(why_unknown(vae))
        return vae
    convolution.dispatcher.require(backend, vae.device)
    if replaced := [entry for entry in _ENTRIES if entry in vars(vae)]:
        notice(f"VAE: another pack has replaced its {' and '.join(replaced)}, which Thyme leaves as they are")
    earlier = vars(vae).get(_KEY)
    estimates = earlier.estimates if earlier else {method: getattr(vae, f"memory_used_{method}") for method in coders}
    patch = Patch(earlier.kind if earlier else type(vae), estimates, VaeRecord(precision, backend))
    patched = with_attributes(vae, **{_KEY: patch})
    patched.__class__ = _with_our_entries(patch.kind)
    for method, coder in coders.items():
        with contextlib.suppress(UnknownLayerError):  # it is told when it is called
            setattr(
                patched,
                f"memory_used_{method}",
                functools.partial(coder(vae.first_stage_model).memory, estimates[method]),
            )
    return patched


def why_unknown(vae: Vae) -> str:
    name = type(getattr(vae, "first_stage_model", None) or vae).__name__
    return f"this VAE ({name}) passes through unchanged: Thyme knows those of Wan 2.1, Wan 2.2 and MiniMax H3's video"


def record_of(vae: Vae) -> VaeRecord | str:
    """Or why it has none."""
    if patch := getattr(vae, _KEY, None):
        return patch.record
    known = coders_of(getattr(vae, "first_stage_model", None))
    return "this VAE has not passed through Thyme VAE" if known else why_unknown(vae)


@functools.cache
def _with_our_entries(kind: type) -> type:
    return type(kind.__name__, (kind,), {entry: functools.partialmethod(_enter, entry) for entry in _ENTRIES})


def _enter(vae: Vae, entry: str, /, *args: Any, **kwargs: Any) -> Tensor:
    patch, method, journal, started = getattr(vae, _KEY), entry.removesuffix("_tiled"), Journal(), time.perf_counter()
    stock = with_attributes(vae, **{f"memory_used_{name}": each for name, each in patch.estimates.items()})
    stock.__class__ = patch.kind
    run = patch.record.runs[method] = VaeRun(journal)
    with journal.open():
        result = _ours(
            patch,
            stock,
            entry,
            run,
            lambda view: getattr(patch.kind, entry)(view, *args, **kwargs),
            (*args, *kwargs.values()),
        )
        if isinstance(result, str):
            notice(f"VAE: ComfyUI's own code does the {method[:-1]}ing, as {result}")
            run.lines.clear()
            result = getattr(patch.kind, entry)(stock, *args, **kwargs)
    run.seconds = time.perf_counter() - started
    return result


def _ours(
    patch: Patch, stock: Vae, entry: str, run: VaeRun, enter: Callable[[Vae], Tensor], given: tuple[Any, ...]
) -> Tensor | str:
    """The result, or why there is none."""
    method, network = entry.removesuffix("_tiled"), stock.first_stage_model
    if method not in (coders := coders_of(network)):
        return "another node has replaced its network"
    try:
        coder = coders[method](network)
    except UnknownLayerError as error:
        return str(error)
    if cause := _why_not(patch, coder):
        return cause
    estimate = functools.partial(coder.memory, patch.estimates[method])
    call = VaeCall(stock, coder, patch.record, run, estimate, next(iter(given), None))
    changes: dict[str, Any] = {f"memory_used_{method}": lambda shape, _: estimate(shape, stock.vae_dtype)}
    conversion = _PIXEL_CONVERSIONS[method]
    # The host would convert all the pixels on the CPU, while the card waits.
    if coder.converts_pixels and entry == method and not _is_customised(patch, stock, method, conversion):
        call.context.convert_pixels, changes[conversion] = getattr(stock, conversion), unchanged
        changes |= {"vae_dtype": given[0].dtype} if method == "encode" else {}
    try:
        return enter(with_attributes(stock, first_stage_model=call.network(), **changes))
    except UnknownArgumentError as error:
        return str(error)


def _why_not(patch: Patch, coder: Coder) -> str | None:
    network, bypassed = coder.network, coder.bypassed()
    pack = (
        patch.inspector.watch(network, coder.method, bypassed)()
        or patch.inspector.watch_methods([network], coder.replaced)()
    )
    if pack:
        return f"{pack} has patched it"
    if not all(map(_is_plain_or_int8, (getattr(part, "weight", None) for part in bypassed))):
        return "Thyme does not know the format of its weights"
    if type(coder) not in patch.parity:
        patch.parity[type(coder)] = vae_parity.agrees(coder, HOST)
    return None if patch.parity[type(coder)] else "this version of it computes something else than Thyme's would"


def _is_plain_or_int8(weight: Any) -> bool:
    return weight is None or type(weight) in (nn.Parameter, Tensor) or is_convrot(weight)


def _is_customised(patch: Patch, stock: Vae, method: str, conversion: str) -> bool:
    """Another pack's conversion may need the whole clip, or may not be called at all."""
    return bool(
        patch.inspector.watch_methods([stock], [method])()
        or patch.inspector.watch_function(getattr(stock, conversion))()
    )

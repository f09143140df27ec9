import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfy_thyme.kernels import linear, requantize, trials
from comfy_thyme.kernels.backend import Support
from comfy_thyme.kernels.cards import card_of
from comfy_thyme.kernels.linear.operands import GROUP
from comfy_thyme.kernels.linear.rotation import rotate
from comfy_thyme.kernels.requantize.reference import ReferenceRequantize
from harness.compare import relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def spec_on(device):
    return requantize.dispatcher.spec_for(requantize.call_of(torch.device(device)))


def gaussian(device, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", requantize.FORMATS)
@settings(max_examples=8)
@given(outputs=st.integers(1, 40), groups=st.sampled_from([1, 3, 20, 54]), skipped=st.integers(0, 1))
def test_any_gguf_bytes_give_what_the_gguf_package_reads_in_them(device, form, outputs, groups, skipped):
    gguf = pytest.importorskip("gguf")
    data = spec_on(device).gguf(form, skipped + outputs, groups * GROUP)[skipped:]
    expected = torch.from_numpy(gguf.quants.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[form]))
    assert torch.equal(requantize.FORMATS[form].decode(data.cpu()), expected)
    codes, scales = (x.cpu() for x in requantize.widen_gguf(data, form, groups * GROUP))
    assert (codes - rotate(expected) / scales).abs().max() < 0.501
    assert (codes.abs().amax(1) == 127).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [{}, {"group_size": 64, "scale_dtype": torch.float32}, {"codebook": False}], ids=str
)
def test_w4a8_gives_the_weight_that_kitchen_reads_in_it(device, options):
    kitchen = pytest.importorskip("comfy_kitchen.tensor.w4a8_int8", reason="this comfy-kitchen has no W4A8")
    nibbles, group_scales, scales, _, levels = kitchen.quantize_w4a8_int8_weight(gaussian("cpu", 40, 768), **options)
    size = options.get("group_size", 16)
    expected = kitchen.dequantize_w4a8_int8_weight(
        nibbles, group_scales, scales, levels, None, size, GROUP, torch.float
    )
    codes = requantize.widen_w4a8(*(x if x is None else x.to(device) for x in (nibbles, group_scales, levels)))
    assert relative_error(linear.dequantize_weight(codes.cpu(), scales[:, None]), expected) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [0.02, 0.2, 1, 20])
@pytest.mark.parametrize("given_as", ["a difference", "a patched weight"])
def test_merging_keeps_a_change_of_any_size_and_adds_one_rounding(device, steps, given_as):
    base = linear.quantize_weight(gaussian(device, 1024, 2048) / 50)
    weight, change = linear.dequantize_weight(*base), gaussian(device, 1024, 2048, seed=1) * base[1] * steps
    merged = requantize.merge(change, base) if given_as == "a difference" else requantize.merge(weight + change)
    moved = linear.dequantize_weight(*merged) - weight
    assert float((moved * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.04)
    assert relative_error(weight + moved, weight + change) < 1.1 * relative_error(
        weight * 50, gaussian(device, 1024, 2048)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_of_zeros_stays_so_and_a_nan_shows(device):
    dense = gaussian(device, 3, 512)
    dense[0], dense[1, 300] = 0, torch.nan
    codes, scales = requantize.merge(dense)
    assert not codes[0].any()
    assert scales.isfinite().flatten().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: requantize.widen_gguf(torch.zeros(4, 144, dtype=torch.uint8), "Q6_K", 256), "is no Q6_K weight"),
        (lambda: requantize.widen_gguf(torch.zeros(4, 18, dtype=torch.uint8), "Q4_0", 32), "multiple of 256"),
        (lambda: requantize.widen_w4a8(torch.zeros(4, 128, dtype=torch.int8), torch.ones(4, 32), None), "groups of"),
        (lambda: requantize.merge(torch.zeros(8, 256), linear.quantize_weight(torch.ones(4, 256))), "does not fit"),
    ],
)
def test_a_weight_of_the_wrong_size_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()


class Sound(ReferenceRequantize):
    name, plain, support = "sound", False, Support()


class SwapsNibbles(Sound):
    name = "swaps nibbles"

    def widen_w4a8(self, nibbles, *rest):
        return super().widen_w4a8(nibbles, *rest).unflatten(1, (-1, 2)).flip(2).flatten(1)


class KeepsTheGrid(Sound):
    name = "keeps the grid"

    def merge(self, dense, base):
        return linear.quantize_weight(dense.float() + (0 if base is None else linear.dequantize_weight(*base)))


def test_the_trial_rejects_a_wrong_backend(hold_trials_here):
    hold_trials_here()
    backends = Sound(), SwapsNibbles(), KeepsTheGrid()
    found = trials.results(trials.Trial(spec_on("cpu"), card_of(torch.device("cpu")), backends))
    assert found["sound"].cause is None
    assert "W4A8" in found["swaps nibbles"].cause
    assert "a patched weight" in found["keeps the grid"].cause


@pytest.mark.gpu
def test_our_kernels_pass_their_trial():
    call = requantize.call_of(torch.device("cuda", torch.cuda.current_device()))
    assert requantize.dispatcher.decide("auto", call).chosen == "thyme"

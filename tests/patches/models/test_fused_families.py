"""Each family's fused block against the host's own, by sampling."""

import functools

import pytest
import torch

from harness import families, models
from harness.compare import relative_error
from harness.families import noise
from harness.measure import GPU

UNQUANTISED, QUANTISED = 0.02 if GPU else 1e-5, 0.025
MASKED = ("padding", "guides", "masked guides")


def inputs(architecture, case):
    """What `sample` takes, beyond the model."""
    if "guides" in case:
        bands = torch.tensor([0.0, 0.5, 1.0]).repeat_interleave(3)[:, None].expand(9, 8)
        weights = {"guides": 0.7, "masked guides": bands, "soft guides": noise(9, 8).sigmoid()}[case]
        return dict(zip(("conditioning", "latent"), families.with_guides(architecture, weights), strict=True))
    if case in ("control", "strengths"):
        strengths = {"pose_strength": 0.5, "reference_strength": 4.0} if case == "strengths" else {}
        return {"conditioning": families.with_control(architecture) | strengths, "cfg": 2.0 if strengths else 1.0}
    reference = noise(*architecture.latent_shape((96, 128, 1)))
    return {
        "plain": {},
        "batch": {"cfg": 2.0},
        "padding": {"conditioning": {"attention_mask": (torch.arange(24) < 15).long()[None]}, "cfg": 2.0},
        "edit": {"conditioning": {"reference_latents": [reference], "reference_latents_method": "index_timestep_zero"}},
        "silent": {"latent": {"samples": torch.zeros(architecture.latent_shape())}},
    }[case]


@pytest.fixture
def run(host, small, report, chunk_rows):
    """A function that samples a patched model, and gives its error and report."""

    def sample(name, case, patch):
        chunk_rows(128)
        architecture, model = small(name)
        patched, options = patch(model), inputs(architecture, case)
        return relative_error(architecture.sample(host, patched, **options), stock(name, case)), report(patched)

    @functools.cache
    def stock(name, case):
        architecture, model = small(name)
        return architecture.sample(host, model, **inputs(architecture, case))

    return sample


@pytest.mark.parametrize(
    ("name", "case", "blocks"),
    [
        ("QWEN_IMAGE", "padding", 2),
        ("QWEN_IMAGE", "edit", 2),
        ("Z_IMAGE", "batch", 4),
        ("Z_IMAGE", "edit", 4),
        ("LTX2", "padding", 2),
        ("LTX2", "guides", 2),
        ("LTX2_3", "masked guides", 2),
        ("LTX2_3", "silent", 2),
        ("VACE", "control", 4),
        ("ANIMATE2", "strengths", 2),
        ("ANIMATE2", "plain", 2),
    ],
)
def test_it_is_fused_in_int8_and_unquantised_it_is_the_hosts(host, thyme, run, monkeypatch, name, case, blocks):
    monkeypatch.setattr(host.module("patches.models.ltx2.outer"), "OUTER_ROWS", 100)
    unquantised = functools.partial(thyme.both, backend="exact", keep_exact="*")
    for patch, limit in ((unquantised, UNQUANTISED), (thyme.both, QUANTISED)):
        error, report = run(name, case, patch)
        assert error < limit
        assert (report["Blocks"], report["Fallbacks"]) == ([f"{blocks} fused"], ["none"])
    masked = case in MASKED and (name, case) != ("LTX2", "padding")  # whose prompt is only in cross-attention
    precision = "accurate" if name == "Z_IMAGE" else "fast"
    assert report["Block attention"] == [f"{blocks} INT8, {'with a mask' if masked else precision}"]
    assert ("precision is always accurate" in str(report)) == (precision == "accurate")
    assert all(line.endswith("moved none") for line in report["Guard"])


@pytest.mark.parametrize(("name", "case"), [("QWEN_IMAGE", "padding"), ("LTX2_3", "guides")])
def test_a_mask_stays_in_int8_without_the_linears(thyme, run, name, case):
    error, report = run(name, case, thyme.attention)
    assert 0 < error < 0.01
    assert report["Block attention"] == ["2 INT8, with a mask"]
    assert report["Guard"][0].endswith("moved none")


def test_guides_with_a_strength_for_each_token_run_on_the_hosts_attention(thyme, run):
    error, report = run("LTX2", "soft guides", thyme.both)
    assert error < QUANTISED
    assert report["Blocks"] == ["2 on ComfyUI's forward, with MLP streamed"]
    assert any("its mask is more than a bias for each key" in line for line in report["Fallbacks"])


def test_ltx_embeds_a_timestep_for_each_frame_and_not_for_each_token(host, thyme, small):
    architecture, model = small("LTX2_3")
    options, counts = inputs(architecture, "guides"), []
    embedding = model.model.diffusion_model.av_ca_video_scale_shift_adaln_single
    with embedding.register_forward_pre_hook(lambda _, args: counts.append(len(args[0]))):
        for each in (model, thyme.both(model)):
            architecture.sample(host, each, **options)
    frames, height, width = options["latent"]["samples"].unbind()[0].shape[2:]
    assert (counts[0], counts[-1]) == (frames * height * width, frames)


@pytest.mark.parametrize("option", ["run_vx", "run_ax", "a2v_cross_attn", "v2a_cross_attn"])
def test_ltxs_switches_are_honoured(host, thyme, small, report, option):
    architecture, model = small("LTX2")
    model = model.clone()
    model.model_options["transformer_options"][option] = False
    patched = thyme.both(model, "exact", keep_exact="*")
    assert relative_error(architecture.sample(host, patched), architecture.sample(host, model)) < UNQUANTISED
    assert report(patched)["Blocks"] == ["2 fused"]


def test_animate_2s_cached_pose_gives_the_same(host, thyme, small, report, request):
    architecture, model = small("ANIMATE2")
    from comfy.ldm.wan.model_animate2 import PoseBranchCache

    patched, options = thyme.both(model), inputs(architecture, "control") | {"steps": 2}
    expected = architecture.sample(host, patched, **options)
    patched.model_options["transformer_options"]["animate2_cache"] = cache = PoseBranchCache()
    request.addfinalizer(cache.free)  # as its node does: RAM that is freed while pinned breaks later copies
    assert relative_error(architecture.sample(host, patched, **options), expected) < 1e-3
    assert cache.filled(2)
    assert report(patched)["Blocks"] == ["2 fused"]


@pytest.mark.parametrize(("name", "case"), [("QWEN_IMAGE", "plain"), ("LTX2_3", "plain"), ("ANIMATE2", "control")])
def test_sparse_attention_that_keeps_nearly_all_is_close(host, thyme, run, monkeypatch, name, case):
    monkeypatch.setattr(host.module("kernels.sparse"), "_is_faster", lambda *_: True)
    error, report = run(name, case, lambda model: thyme.sparse(thyme.both(model), keep=0.999, start_percent=0))
    assert error < QUANTISED
    assert report["Block attention"] == ["2 INT8, sparse"]


@pytest.mark.parametrize("name", ["QWEN_IMAGE", "Z_IMAGE", "LTX2"])
def test_a_lora_keeps_its_effect(host, thyme, small, name):
    architecture, model = small(name)
    state = architecture.state()
    adapted = thyme.with_lora(model, models.lora(state, layers=families.block_linears(state)))
    stock, expected, found = (architecture.sample(host, each) for each in (model, adapted, thyme.both(adapted)))
    assert relative_error(found, expected) < relative_error(stock, expected) / 10


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("QWEN_IMAGE", "transformer_blocks.0.txt_mlp.net.0"),
        ("Z_IMAGE", "layers.0.attention_norm2"),
        ("LTX2", "transformer_blocks.0.video_to_audio_attn"),
        ("VACE", "vace_blocks.1.norm2"),
    ],
)
def test_a_hook_inside_a_block_keeps_its_effect(host, thyme, small, report, name, part):
    architecture, model = small(name)
    options, patched = inputs(architecture, "control" if name == "VACE" else "plain"), thyme.both(model)
    with model.model.diffusion_model.get_submodule(part).register_forward_hook(lambda _, __, result: -3 * result):
        found, expected = (architecture.sample(host, each, **options) for each in (patched, model))
    assert relative_error(found, expected) < QUANTISED
    assert sum(int(line.split()[0]) for line in report(patched)["Blocks"] if "fused" not in line) == 1


@pytest.mark.parametrize("name", ["QWEN_IMAGE", "Z_IMAGE", "LTX2"])
def test_a_host_whose_block_computes_something_else_keeps_it(host, thyme, small, report, monkeypatch, name):
    """Only what the parity check gets from the host changes, and of two results only the second."""
    architecture, model = small(name)
    family = host.module("patches.models").family_of(model.model.diffusion_model)
    replacement = host.module("patches.models.replacement").BlockReplacement

    def changed(self, *args, **kwargs):
        result = self.hosts_method(self.module, *args, **kwargs)
        return (result[0], 1.1 * result[1]) if isinstance(result, tuple) else 1.1 * result

    monkeypatch.setattr(replacement, "host", changed)
    architecture.sample(host, patched := thyme.both(model))
    found = report(patched)
    assert family.title(model.model.diffusion_model) in found["Model"][0]
    assert "fused" not in found["Blocks"][0]
    assert found["Fallbacks"][0].endswith("it no longer computes what Thyme's does")

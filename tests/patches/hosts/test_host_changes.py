"""The host changes monthly. Known changes run at full speed; unknown ones fall back to its own code."""

import functools
import inspect
import types

import pytest
import torch

from harness.compare import relative_error


@pytest.fixture
def h3(host):
    from comfy.ldm.minimax import model

    return model


@pytest.fixture
def update_host(monkeypatch):
    """Gives a class of the host's a new method, as an update would."""

    def update(owner, function):
        name, file = owner.__module__, inspect.getfile(owner)
        scope, code = function.__globals__ | {"__name__": name, "__file__": file}, function.__code__
        compiled = types.FunctionType(
            code.replace(co_filename=file), scope, None, function.__defaults__, function.__closure__
        )
        compiled.__kwdefaults__ = function.__kwdefaults__
        vars(compiled).update(vars(function))
        monkeypatch.setattr(owner, function.__name__, compiled, raising=False)

    return update


def close_to_stock(thyme, family):
    model = thyme.load(family)
    stock = thyme.sample(model)
    return relative_error(thyme.sample(thyme.both(model)), stock) < 0.015


def with_block_arguments(model, **arguments):
    model = model.clone()
    for index, block in enumerate(model.model.diffusion_model.blocks):

        def call(args, _extra, block=block):
            inputs = [args[name] for name in ("img", "t_emb", "mod_segments", "rope_freqs")]
            return {"img": block(*inputs, transformer_options=args["transformer_options"], **arguments)}

        model.set_model_patch_replace(call, "dit", "double_block", index)
    return model


@pytest.fixture
def block_takes_attention(h3, update_host):
    if "attention" in inspect.signature(h3.DiTBlock.forward).parameters:
        return
    earlier = h3.DiTBlock.forward

    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options={}, attention=None):  # noqa: B006
        block = self if attention is None else types.SimpleNamespace(**self._modules | {"attn": attention})
        return earlier(block, x, t_emb, mod_segments, rope_freqs, transformer_options)

    update_host(h3.DiTBlock, forward)


@pytest.mark.usefixtures("block_takes_attention")
def test_h3s_block_stays_fused_when_its_attention_argument_is_none(thyme, ran):
    patched = thyme.both(thyme.model("h3"))
    expected = thyme.sample(patched)
    assert torch.equal(thyme.sample(with_block_arguments(patched, attention=None)), expected)
    assert ran == {"block": 2}


@pytest.mark.usefixtures("block_takes_attention")
def test_h3s_block_runs_the_attention_that_it_is_given(thyme, ran):
    model = with_block_arguments(thyme.model("h3"), attention=lambda x, **_: x.flip(0))
    expected = thyme.sample(model)
    assert (
        relative_error(thyme.sample(thyme.both(model)), expected) < 0.015 < relative_error(thyme.stock("h3"), expected)
    )
    assert ran == {"mlp": 2}


def test_h3s_head_gets_its_further_arguments_on_every_slice(host, thyme, h3, update_host, monkeypatch, ran):
    earlier, slices = h3.FinalLayer.forward, []
    is_newest = len(inspect.signature(earlier).parameters) > 5

    def forward(self, x, t_emb, video_seg, audio_seg, sigma, sample_sigmas, shifts):
        slices.append(video_seg[1] - video_seg[0])
        further = (sigma, sample_sigmas, shifts) if is_newest else ()
        video, audio = earlier(self, x, t_emb, video_seg, audio_seg, *further)
        return video * shifts[0], audio * shifts[1]  # as a bank weighs its heads

    def call(self, *args):
        return self.forward(*args[:4], 0.5, None, (2.0, 3.0))

    update_host(h3.FinalLayer, forward)
    monkeypatch.setattr(h3.FinalLayer, "__call__", call)
    monkeypatch.setattr(host.module("patches.models.h3.outer"), "OUTER_ROWS", 100)
    assert close_to_stock(thyme, "h3")
    assert slices == [252, 100, 100, 52]
    assert ran == {"block": 2}


def test_h3s_segments_may_give_each_token_its_own_row(host, thyme, h3, monkeypatch, chunk_rows, ran):
    def by_token(segment, rows):
        start, stop, _ = segment
        return start, stop, torch.arange(stop - start, device=device) // 7 % rows

    def block(self, x, t_emb, segments, *args, **kwargs):
        if len(segments) > 2 and len(x) > 100:
            segments = [*segments[:-1], by_token(segments[-1], 3 * len(t_emb))]
        return self.forward(x, t_emb, segments, *args, **kwargs)

    def head(self, x, t_emb, video, *args):
        return self.forward(x, t_emb, by_token(video, len(t_emb)), *args)

    model = thyme.model("h3")
    device, unmasked = model.load_device, thyme.sample(model, steps=2)
    chunk_rows(128)
    monkeypatch.setattr(host.module("patches.models.h3.outer"), "OUTER_ROWS", 100)
    monkeypatch.setattr(h3.FinalLayer, "__call__", head)
    network = model.model.diffusion_model
    monkeypatch.setattr(
        h3.DiTBlock,
        "__call__",
        lambda self, *a, **k: (block if self in list(network.blocks) else torch.nn.Module.__call__)(self, *a, **k),
    )
    expected = thyme.sample(model, steps=2)
    assert (
        relative_error(thyme.sample(thyme.both(model), steps=2), expected) < 0.015 < relative_error(unmasked, expected)
    )
    assert ran == {"block": 4}


def choose_attention(model, method, function):
    """What a checkpoint's attention config leaves on the first block."""
    attention = model.model.diffusion_model.blocks[0].attn
    vars(attention)["comfy_attention"] = types.SimpleNamespace(method=method, function=function)


@pytest.mark.parametrize("method", [None, "comfy_kitchen_int8"])
def test_a_checkpoints_dense_attention_gives_way_to_ours(thyme, ran, method):
    model = thyme.load("h3")
    choose_attention(model, method, method and print)
    assert torch.equal(thyme.sample(thyme.both(model)), thyme.sample(thyme.both(thyme.model("h3"))))
    assert ran == {"block": 2}


def test_a_checkpoints_sparse_attention_is_honoured(thyme, ran, notices):
    model = thyme.load("h3")
    choose_attention(model, "comfy_kitchen_sol", print)
    # An override would outrank the checkpoint's choice.
    assert thyme.during(thyme.both(model), lambda _, options: options.get("optimized_attention_override")) is None
    assert ran == {"block": 1, "mlp": 1, "linear": 2}
    assert "chooses its own attention" in notices()


def test_an_argument_that_we_have_never_seen_goes_to_the_hosts_code(thyme, h3, update_host, ran, notices):
    earlier = h3.DiTBlock.forward

    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options={}, *, reverse=False):  # noqa: B006
        out = earlier(self, x, t_emb, mod_segments, rope_freqs, transformer_options)
        return out.roll(1, 1) if reverse else out

    update_host(h3.DiTBlock, forward)
    model = thyme.load("h3")
    thyme.sample(thyme.both(model))
    assert ran == {"block": 2}
    model = with_block_arguments(model, reverse=True)
    expected = thyme.sample(model)
    assert relative_error(thyme.sample(thyme.both(model)), expected) < 0.015
    assert ran == {"attention": 2, "mlp": 2}
    assert "an argument that Thyme does not know" in notices()


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("DiTBlock", {"attention": 2, "mlp": 2}),
        ("Attention", {"override": 2, "mlp": 2, "linear": 4}),
        ("MLP", {"attention": 2, "linear": 2}),  # the host multiplies by fc2 without calling it
    ],
)
def test_a_forward_that_computes_something_new_falls_back(thyme, h3, update_host, ran, notices, name, levels):
    earlier = getattr(h3, name).forward

    @functools.wraps(earlier)
    def forward(*args, **kwargs):
        return earlier(*args, **kwargs) * 1.3

    update_host(getattr(h3, name), forward)
    assert close_to_stock(thyme, "h3")
    assert ran == levels
    assert f"{name} runs ComfyUI's own forward: it no longer computes" in notices()


def test_a_kind_of_patch_that_the_host_has_learnt_to_run_keeps_its_effect(thyme, h3, update_host, ran, notices):
    earlier = h3.Attention.forward

    def forward(self, x, rope_freqs=None, transformer_options={}):  # noqa: B006
        out = earlier(self, x, rope_freqs, transformer_options)
        for patch in transformer_options.get("patches", {}).get("attn1_output_patch", []):
            out = patch(out, transformer_options)
        return out

    update_host(h3.Attention, forward)
    model = thyme.load("h3")
    unpatched = thyme.sample(thyme.both(model))
    assert ran == {"block": 2}
    model.set_model_attn1_output_patch(lambda out, _: out * 4)
    expected = thyme.sample(model)
    assert relative_error(thyme.sample(thyme.both(model)), expected) < 0.03 < relative_error(unpatched, expected)
    assert ran == {"override": 2, "mlp": 2, "linear": 4}
    assert "a kind of patch that Thyme does not know" in notices()


def test_a_block_that_is_built_in_a_new_way_falls_back(thyme, h3, update_host, ran, notices):
    model, stock = thyme.model("h3"), thyme.stock("h3")

    def __init__(self, config):  # noqa: N807
        torch.nn.Module.__init__(self)

    update_host(h3.DiTBlock, __init__)
    assert relative_error(thyme.sample(thyme.both(model)), stock) < 0.015
    assert ran.keys() == {"override", "linear"}
    assert "builds its blocks in a way that Thyme does not know" in notices()

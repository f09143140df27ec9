import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import models
from harness.compare import relative_error
from harness.measure import DEVICE, GPU


@pytest.fixture
def seen(host, thyme):
    """A function that samples a model, and gives each watched block's worst error and moves, by kind."""

    def sample(model, **options):
        sample.result = thyme.sample(model, **{"steps": 3} | options)
        plots = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model).ui["thyme_errors"]
        return {plot["kind"]: {block.pop("name"): block for block in plot["blocks"]} for plot in plots}

    return sample


def moves(found):
    return {(name, kind): each["moves"] for kind in found for name, each in found[kind].items() if each["moves"]}


def with_loud_attention(host, thyme, family):
    return host.load(f"loud-{family}", models.with_outliers(thyme.weights(family, layers=3), block=1))


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_a_healthy_model_is_watched_and_left_alone(thyme, seen, family):
    found = seen(thyme.both(thyme.model(family)))
    assert list(found["attention"]) == list(found["linears"]) == ["blocks.0", "blocks.1"]
    assert all(0.002 < block["error"] < 0.05 for blocks in found.values() for block in blocks.values())
    assert moves(found) == {}
    watched = seen.result
    assert seen(thyme.unguarded(thyme.model(family))) == {}
    assert torch.equal(seen.result, watched)


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_a_block_with_outliers_moves_alone_and_again_in_the_next_run(host, thyme, seen, notices, family):
    loud = with_loud_attention(host, thyme, family)
    stock, model = thyme.sample(loud, steps=8), thyme.attention(loud)
    found, guarded = seen(model, steps=8), seen.result
    assert moves(found) == {("blocks.1", "attention"): ["accurate", "exact"]}
    assert "blocks.1: the guard moved its attention to exact" in notices()
    assert seen(model, steps=8) == found
    assert torch.equal(seen.result, guarded)
    unguarded = thyme.sample(thyme.attention(loud, error_budget=0), steps=8)
    assert relative_error(guarded, stock) < 0.7 * relative_error(unguarded, stock)


def test_two_experts_of_two_steps_never_pass_on_a_bad_step(host, thyme):
    def sample(patch):
        experts, latent = [patch(with_loud_attention(host, thyme, "wan")) for _ in range(2)], None
        for first, expert in zip((0, 2), experts, strict=True):
            latent = thyme.sample_part(expert, first, first + 2, 4, latent)
        return latent["samples"]

    stock = sample(lambda model: model)
    assert relative_error(sample(thyme.attention), stock) < 0.015
    assert relative_error(sample(lambda model: thyme.attention(model, error_budget=0)), stock) > 0.02


def test_a_cache_around_the_network_sees_a_repeated_step_once(host, thyme):
    results = []

    def cache(executor, *args, **kwargs):
        results.append(executor(*args, **kwargs))
        return results[-1]

    loud = with_loud_attention(host, thyme, "wan")
    for model in (loud, thyme.attention(loud)):
        thyme.sample(thyme.wrapped(model, cache, "diffusion_model"))
    stock, guarded = results
    assert relative_error(guarded, stock) < 0.02


def test_a_causal_models_cache_is_rewound_for_the_repeat(host, thyme):
    loud = host.load_causal("loud-causal", models.with_outliers(thyme.weights("wan", layers=3), block=1))
    stock, guarded = (host.sample_causal(model, (128, 128, 9)) for model in (loud, thyme.attention(loud)))
    assert relative_error(guarded, stock) < 0.02


def test_one_head_of_forty_is_found_and_named(host, thyme, seen, notices):
    state = dict(thyme.weights("h3", heads=40, layers=1))
    model = thyme.attention(host.load("forty-heads", state))
    kind = (
        host.module("kernels.attention.thyme").ThymeKV
        if GPU
        else host.module("kernels.attention.reference").ReferenceKV
    )

    def attend(kv, q, *args, run=kind.attend):
        out = run(kv, q, *args)
        out[:, :, 17] *= 1.35 if q.shape[1] > 100 else 1
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "attend", attend)
        assert moves(seen(model, steps=1))["blocks.0", "attention"][-1] == "exact"
    assert "in head 17 of the" in notices()


def test_audio_is_judged_apart_from_video(host, thyme, seen, notices, monkeypatch):
    kind = (
        host.module("kernels.attention.thyme").ThymeKV
        if GPU
        else host.module("kernels.attention.reference").ReferenceKV
    )

    def attend(kv, q, *args, run=kind.attend):
        out = run(kv, q, *args)
        out[:, 16:24] *= 1.3  # just after the text
        return out

    monkeypatch.setattr(kind, "attend", attend)
    assert moves(seen(thyme.both(thyme.model("h3")), steps=1))["blocks.0", "attention"][-1] == "exact"
    assert "of the audio tokens" in notices()


@pytest.mark.parametrize("precision", ["fast", "accurate"])
def test_audio_beside_video_with_thirty_times_its_values(host, thyme, precision):
    loud = host.load("loud-video", models.with_loud_video(thyme.weights("h3", layers=4), 30))
    stock, ours = (
        thyme.sample_part(model, 0, 4, 4, size=(384, 256, 22))["samples"].unbind()[1]
        for model in (loud, thyme.attention(loud, precision=precision, error_budget=0))
    )
    assert relative_error(ours, stock) < 0.06


def test_a_level_with_the_same_arithmetic_is_skipped(host, thyme, seen, monkeypatch):
    for module, name in (("thyme", "ThymeAttention"), ("reference", "ReferenceAttention")):
        monkeypatch.setattr(getattr(host.module(f"kernels.attention.{module}"), name), "arithmetic", lambda *_: "INT8")
    assert moves(seen(thyme.attention(with_loud_attention(host, thyme, "wan")))) == {
        ("blocks.1", "attention"): ["exact"]
    }


@given(
    shares=st.lists(st.floats(0.01, 1), min_size=1, max_size=8),
    errors=st.lists(st.floats(0, 2), min_size=8, max_size=8),
)
def test_only_heads_over_the_budget_get_more_and_always_more(host, shares, errors):
    wanted = host.module("patches.guard.levels").larger_shares(shares, errors[: len(shares)], 0.15, 0.25)
    for share, error, least in zip(shares, errors, wanted or (), strict=False):
        assert least >= min(1.5 * share, 1) if error > 0.15 else least == 0


def test_a_block_that_accurate_brings_within_the_budget_stays_there(thyme, seen):
    fast = seen(thyme.attention(thyme.model("wan")), steps=1)["attention"]
    budget = 0.85 * min(block["error"] for block in fast.values())
    found = seen(thyme.attention(thyme.model("wan"), error_budget=budget))
    assert moves(found) == {(f"blocks.{block}", "attention"): ["accurate"] for block in range(2)}


@pytest.mark.parametrize("patch", ["linears", "both"])
def test_a_linear_whose_input_has_outliers_moves_its_block_to_16_bits(host, thyme, seen, patch):
    state = dict(thyme.weights("wan", layers=3))
    # One channel takes each row's whole range, and the next layer ignores it.
    state["blocks.1.ffn.0.bias"] = state["blocks.1.ffn.0.bias"].index_fill(0, torch.tensor([5]), 3000)
    state["blocks.1.ffn.2.weight"] = state["blocks.1.ffn.2.weight"].index_fill(1, torch.tensor([5]), 0)
    assert moves(seen(getattr(thyme, patch)(host.load("loud-mlp", state)))) == {("blocks.1", "linears"): ["exact"]}


@pytest.mark.parametrize("layer", ["q", "k", "v"])
def test_each_of_the_linears_that_share_their_rows_gets_its_turn(host, thyme, layer):
    state = dict(thyme.weights("wan", layers=2))
    # One channel takes each row's whole range. It swamps the other two layers' error, and this one ignores it.
    state["blocks.1.modulation"] = state["blocks.1.modulation"].clone()
    state["blocks.1.modulation"][0, 0, 5] = 3000
    key = f"blocks.1.self_attn.{layer}.weight"
    state[key] = state[key].index_fill(1, torch.tensor([5]), 0)
    model = thyme.both(host.load("loud-input", state))
    thyme.sample(model, steps=7, cfg=1.0)
    findings = host.module("patches.report.record").last_run(model).findings
    assert (findings["linears"]["blocks.0"].moves, findings["linears"]["blocks.1"].moves) == ([], ["exact"])


def test_chunks_do_not_change_what_it_sees(thyme, seen, chunk_rows):
    model = thyme.both(thyme.model("wan"))
    whole = seen(model, steps=1)
    chunk_rows(128)
    for kind, blocks in seen(model, steps=1).items():
        assert [each["error"] for each in blocks.values()] == pytest.approx(
            [each["error"] for each in whole[kind].values()], rel=0.05
        )


def test_it_watches_attention_that_comes_through_the_override(host, thyme, seen):
    model = thyme.attention(with_loud_attention(host, thyme, "wan"))
    model.set_model_patch(lambda arguments: arguments["x"], "attn1_patch")
    assert moves(seen(model)) == {("blocks.1", "attention"): ["accurate", "exact"]}


@pytest.mark.parametrize(("steps", "expected"), [(1, [0]), (4, [0, 3]), (20, [0, 7, 14])])
def test_one_forward_of_a_few_steps_is_watched(host, thyme, monkeypatch, steps, expected):
    guard, watched, begun = host.module("patches.guard.guard").Guard, [], []
    samples = host.module("patches.guard.samples").ErrorSamples
    begin_step, read = guard.begin_step, samples.read
    monkeypatch.setattr(guard, "begin_step", lambda self, *args: begun.append(args[0]) or begin_step(self, *args))
    monkeypatch.setattr(samples, "read", lambda self: watched.append(begun[-1]) or read(self))
    thyme.sample(thyme.linears(thyme.model("wan")), steps=steps, size=(32, 32, 1), cfg=2.0)
    assert watched == expected


@pytest.mark.parametrize("budget", [-0.1, 6, float("nan")])
def test_a_budget_that_is_no_relative_error_is_refused(thyme, budget):
    for patch in (thyme.attention, thyme.linears):
        with pytest.raises(ValueError, match="error_budget"):
            patch(thyme.model("wan"), error_budget=budget)


@given(
    cuts=st.lists(st.integers(1, 2500), min_size=1, max_size=4),
    group=st.sampled_from([1, 3]),
    loudness=st.sampled_from([1, 30]),
)
def test_exact_rows_are_the_same_however_the_keys_arrive(host, cuts, group, loudness):
    generator = torch.Generator().manual_seed(sum(cuts))
    sizes = (5, 2 * group), (sum(cuts), 2), (sum(cuts), 2)
    q, k, v = (torch.randn(*size, 64, generator=generator).to(DEVICE, torch.bfloat16) for size in sizes)
    exact = host.module("kernels.attention.exact_rows").ExactRows(q * loudness, 0.125)
    for part in zip(k.split(cuts), v.split(cuts), strict=True):
        exact.add(*part)
    expected = host.module("kernels").attend(*(x[None].float() for x in (q * loudness, k, v)), backend="exact")
    assert relative_error(exact.result(), expected[0]) < 0.004

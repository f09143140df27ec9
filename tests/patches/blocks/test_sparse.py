import contextlib

import pytest
import torch

from harness.compare import relative_error
from harness.measure import GPU

SIZES = {"wan": (256, 256, 17), "h3": (384, 384, 22)}  # 1280 and 1008 tokens of video


@pytest.fixture(autouse=True)
def calls(host, monkeypatch):
    """What each sparse attention was asked for. These sequences are so short that on a card they would stay dense."""
    sparse, found = host.module("kernels.sparse"), []
    grouped = host.module("kernels.sparse.grouped").GroupedKV
    monkeypatch.setattr(sparse, "_is_faster", lambda *_: True)
    monkeypatch.setattr(grouped, "__init__", lambda *a, run=grouped.__init__: found.append(a[2]) or run(*a))
    return found


@pytest.fixture
def sample(thyme):
    return lambda family, model, **options: thyme.sample(model, size=SIZES[family], **options)


@pytest.fixture
def output(host):
    return host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute


@pytest.mark.parametrize("family", SIZES)
def test_fused_blocks_are_sparse_and_repeat_their_bits_in_any_chunks(thyme, sample, calls, ran, chunk_rows, family):
    dense = thyme.unguarded(thyme.model(family))
    model = thyme.sparse(dense, start_percent=0, error_budget=0)
    first = sample(family, model)
    assert (len(calls), ran["block"]) == (2, 2)
    assert 0 < relative_error(first, sample(family, dense)) < 0.2
    chunk_rows(128)
    assert relative_error(sample(family, model), first) <= (0 if GPU else 0.01)  # the CPU's products vary with shape


@pytest.mark.parametrize("family", SIZES)
def test_keeping_nearly_all_is_as_close_as_dense(thyme, sample, family):
    model = thyme.sparse(thyme.model(family), keep=0.999, start_percent=0, error_budget=0)
    stock = sample(family, thyme.model(family))
    assert relative_error(sample(family, model), stock) < 1.2 * relative_error(
        sample(family, thyme.attention(thyme.model(family))), stock
    )


def test_it_works_alone_and_in_any_order_and_twice_is_once(host, thyme):
    settings_of, model = host.module("patches.settings").settings_of, thyme.model("wan")
    accurate = {"precision": "accurate"}
    assert settings_of(thyme.sparse(model)) == settings_of(thyme.sparse(thyme.attention(thyme.sparse(model))))
    assert settings_of(thyme.sparse(thyme.attention(model, **accurate))) == settings_of(
        thyme.attention(thyme.sparse(model), **accurate)
    )


@pytest.mark.parametrize("through_override", [False, True])
def test_h3s_text_and_audio_stay_dense(thyme, sample, calls, through_override):
    model = thyme.sparse(thyme.model("h3"), start_percent=0, error_budget=0)
    with contextlib.ExitStack() as hooks:
        for block in model.model.diffusion_model.blocks if through_override else ():
            hooks.enter_context(block.attn.q_norm.register_forward_hook(lambda *_: None))
        sample("h3", model)
    audio = 2 * thyme.host.empty_latent(model, SIZES["h3"])["samples"].unbind()[1].shape[-1]
    assert [each.dense for each in calls] == [16 + audio] * 2


@pytest.mark.parametrize(("bounds", "expected"), [({}, [3, 5]), ({"start_percent": 0, "end_percent": 0.7}, [5, 2])])
def test_the_percentages_are_of_the_whole_schedule(thyme, calls, bounds, expected):
    model, latent, counts = thyme.sparse(thyme.model("wan"), error_budget=0, **bounds), None, []
    for first in (0, 5):
        latent = thyme.sample_part(model, first, first + 5, 10, latent)
        counts.append(len(calls) // 2 - sum(counts))
    assert counts == expected


def test_attention_without_structure_ends_up_dense_before_it_does_harm(host, thyme, sample, output, notices):
    source = thyme.model("wan")
    model = thyme.sparse(source, start_percent=0)
    assert torch.equal(sample("wan", model, steps=2), sample("wan", thyme.attention(source), steps=2))
    assert "moved its sparse attention to dense" in notices()
    assert "2 INT8, fast" in output(model)[1]


def test_a_head_over_the_budget_gets_more_and_the_report_shows_it(host, thyme, sample, output, calls):
    source = thyme.model("h3")
    probe = thyme.sparse(source, start_percent=0, error_budget=1)
    sample("h3", probe)
    (plot,) = (each for each in output(probe).ui["thyme_errors"] if each["kind"] == "sparse attention")
    assert all(0.15 < block["kept"] < 0.3 for block in plot["blocks"])
    model = thyme.sparse(source, start_percent=0, error_budget=0.99 * max(block["error"] for block in plot["blocks"]))
    calls.clear()
    sample("h3", model, steps=2)
    least = next(each.least for each in calls[2:] if each.least is not None)
    assert 0 < least.count_nonzero() < len(least)
    assert "to more key blocks" in output(model)[1]
    assert "of the key blocks" in output(model)[1]


@pytest.mark.parametrize("family", SIZES)
def test_the_hosts_sparse_node_keeps_its_attention_and_its_dense_calls(host, thyme, sample, output, calls, ran, family):
    """A stand-in for the newest host's node: an override from that file, which passes on what it wants dense."""

    def override(dense, *args, **kwargs):
        seen.append(None)
        return dense(*args, **kwargs) * (1 if len(seen) % 2 else -3)

    override.__code__ = override.__code__.replace(co_filename=str(host.path / "comfy_extras/nodes_sparse_attention.py"))
    seen, theirs = [], thyme.model(family).clone()
    theirs.model_options["transformer_options"]["optimized_attention_override"] = override
    expected, model = sample(family, theirs), thyme.sparse(thyme.unguarded(theirs), start_percent=0, error_budget=0)
    seen.clear()
    assert (
        relative_error(sample(family, model), expected)
        < 0.02
        < relative_error(sample(family, thyme.model(family)), expected)
    )
    assert not calls
    sample(family, model)
    assert ran["mlp"] == 2
    assert "the attention of nodes_sparse_attention.py" in output(model)[1]


def test_exact_attention_is_not_made_sparse(thyme, sample, calls, notices):
    sample("wan", thyme.sparse(thyme.model("wan"), "exact", start_percent=0))
    assert not calls
    assert "not sparse, as the selector chose exact" in notices()


@pytest.mark.parametrize(
    "inputs",
    [
        {"keep": 0},
        {"keep": 25},
        {"start_percent": 20},
        {"start_percent": 0.6, "end_percent": 0.5},
        {"error_budget": -1},
    ],
)
def test_a_bad_input_is_named(thyme, inputs):
    with pytest.raises(ValueError, match=next(iter(inputs))):
        thyme.sparse(thyme.model("wan"), **inputs)


@pytest.mark.gpu
def test_a_short_sequence_stays_dense(thyme, monkeypatch, output):
    monkeypatch.undo()
    thyme.sample(model := thyme.sparse(thyme.model("wan"), start_percent=0))
    assert "stays dense, which is faster" in output(model)[1]

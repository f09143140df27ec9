import gc
import itertools
import re
import weakref

import pytest
import torch

from harness import ROOT, models
from harness.measure import GPU


@pytest.fixture
def report(host):
    """A function that gives a model's report, as the lines under each title."""

    def sections(model):
        text = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]
        paragraphs = (paragraph.split("\n  ") for paragraph in text.split("\n\n"))
        return {title: lines for title, *lines in paragraphs}

    return sections


@pytest.fixture
def sampled(thyme, report):
    def run(model):
        thyme.sample(model)
        return report(model)

    return run


def with_query_patch(model):
    model = model.clone()
    model.set_model_patch(lambda arguments: arguments["x"], "attn1_patch")
    return model


@pytest.mark.parametrize(("family", "linears"), [("wan", 20), ("h3", 8)])
def test_a_plain_run_is_fused_and_int8(thyme, sampled, family, linears):
    found = sampled(thyme.both(thyme.model(family)))
    assert (found["Blocks"], found["Block linears"]) == (["2 fused"], [f"{linears} INT8"])
    assert found["Fallbacks"] == ["none"]
    assert f"torch {torch.__version__}" in found["Machine"]
    assert ("Peak memory" in found) == GPU


def first_line(host, model):
    return host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1].splitlines()[0]


def test_the_first_line_is_a_verdict_and_the_run_has_its_time(host, thyme, report):
    model = thyme.both(thyme.model("h3"))
    thyme.sample(model, steps=3)
    verdict = "In INT8: attention in 2 of 2 blocks and 8 of 8 linears" if GPU else "No speed-up: this is a CPU"
    assert re.fullmatch(rf"{verdict}\. [\d.e-]+ s a step\.", first_line(host, model))
    assert re.fullmatch(r"3 steps in [\d.]+ s, ending at .+", report(model)["Last run"][0])
    assert re.match(r"MiniMax H3 \(file-\d+\.safetensors\)", report(model)["Model"][0])


def test_on_a_card_the_verdict_counts_what_ran_after_the_guards_moves(host, thyme, report):
    model = thyme.both(host.load("loud-wan", models.with_outliers(thyme.weights("wan", layers=3), block=1)))
    thyme.sample(model)
    record, card = (
        host.module("patches.report.record").last_run(model),
        host.module("kernels.cards").Card("cuda", 89, "RTX"),
    )
    verdict = host.module("patches.report.verdict").verdict
    assert verdict(record, card).startswith("In INT8: attention in 2 of 3 blocks and 30 of 30 linears. ")
    assert report(model)["Block attention"] == ["2 INT8, fast", "1 exact, by the guard"]
    thyme.sample(model := thyme.attention(thyme.model("wan"), "exact"))
    assert verdict(host.module("patches.report.record").last_run(model), card).startswith("No speed-up: nothing ran")


def test_a_run_that_failed_says_where_it_stopped(host, thyme):
    forwards = itertools.count()

    def fail(executor, *args, **kwargs):
        return executor(*args, **kwargs) if next(forwards) != 2 else 1 / 0

    model = thyme.wrapped(thyme.both(thyme.model("wan")), fail)
    with pytest.raises(ZeroDivisionError):
        thyme.sample(model, steps=5)
    assert first_line(host, model).startswith("Stopped after 2 of 5 steps.")


def test_exact_is_not_compared_with_exact_and_converting_is_no_fallback(host, thyme, sampled):
    found = sampled(host.node("ThymeSagePatch", host.node("ThymeConvRotPatch", thyme.load("wan"))))
    assert not any("0.000" in line for line in found["Guard"])
    assert not any("reference" in line or "thyme-" in line for line in found["Fallbacks"])


def test_the_node_shows_its_text_and_passes_its_input_on(host, thyme):
    latent = object()
    output = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(thyme.model("wan"), latent)
    assert output[0] is latent
    assert output.ui == {"text": (output[1],), "thyme_errors": []}


def test_a_model_that_has_not_run_says_what_to_connect(thyme, report):
    thyme.sample(thyme.both(thyme.model("wan")))
    assert "none of Thyme's nodes" in report(thyme.model("wan"))["Last run"][0]
    assert "None yet" in report(thyme.both(thyme.model("wan")))["Last run"][0]


@pytest.mark.parametrize(("title", "operation"), [("Attention backend", "attention"), ("Linear backend", "linear")])
def test_every_backend_either_ran_or_has_a_reason_in_every_run(host, thyme, sampled, title, operation):
    model = host.node("ThymeSagePatch", host.node("ThymeConvRotPatch", thyme.model("wan")))
    first, second = sampled(model), sampled(model)
    assert (first[title], first["Fallbacks"]) == (second[title], second["Fallbacks"])
    ran = {line.split()[0] for line in first[title] if not line.startswith(("not ", "A speed-up is "))}
    others = [line[4:].split(": ")[0].split(", ") for line in first[title] if line.startswith("not ")]
    names = [*ran, *(name for group in others for name in group)]
    assert ran
    backends = host.module(f"kernels.{operation}").dispatcher.backends
    assert sorted(names) == sorted({name.split("-")[0] for name in backends})


@pytest.mark.parametrize(("manner", "explained"), [("STREAMED", True), ("WHOLE", False)])
def test_times_that_include_the_norm_and_rope_say_so(host, manner, explained):
    attention = host.module("kernels.attention")
    size = 24, 4096, 4096, getattr(attention.backend, manner)
    call = attention.call_of(torch.device("cpu"), torch.float16, 128, "fast", size=size)
    decision = host.module("kernels.decision").Decision("thyme", {}, None, 1.5)
    lines = host.module("patches.report.text")._backends(attention.dispatcher, "auto", {("auto", call): decision})
    assert ("norm and RoPE" in lines[-1]) == explained


def test_what_the_guard_asked_for_is_told_from_what_the_selector_did(host, thyme, report):
    model = thyme.attention(host.load("loud-wan", models.with_outliers(thyme.weights("wan", layers=3), block=1)))
    thyme.sample(model, steps=3)
    ran = [line for line in report(model)["Attention backend"] if " ran (" in line]
    accurate = [line.startswith("exact ran (exact was asked for)") for line in ran if "accurate" in line]
    assert accurate == [False, True]


@pytest.mark.parametrize(("patch", "part"), [("attention", "attention"), ("linears", "MLP")])
def test_one_patch_alone_reports_only_its_half(thyme, sampled, patch, part):
    found = sampled(getattr(thyme, patch)(thyme.model("wan")))
    assert found["Blocks"] == [f"2 on ComfyUI's forward, with {part} streamed"]
    assert found["Linear backend" if patch == "attention" else "Attention backend"] == ["none of Thyme's was called"]


def test_a_fallback_shows_in_each_run_that_has_it_and_in_no_other(thyme, report, sampled):
    plain = thyme.both(thyme.model("wan"))
    patched = with_query_patch(thyme.both(thyme.model("wan")))
    for _ in range(2):
        found = sampled(patched)
        assert any("needs whole Q and K" in line for line in found["Fallbacks"])
        assert found["Blocks"] == ["2 on ComfyUI's forward, with MLP streamed"]
        assert sampled(plain)["Fallbacks"] == ["none"]
    assert report(patched) == found


def test_blocks_are_counted_one_by_one(thyme, sampled):
    model = thyme.load("wan")
    with model.model.diffusion_model.blocks[1].norm2.register_forward_hook(lambda *_: None):
        found = sampled(thyme.both(model))
    assert found["Blocks"] == ["1 fused", "1 on ComfyUI's forward, with attention and MLP streamed"]


def test_layers_are_counted_by_form_and_patches_by_means(thyme, sampled):
    state = thyme.state("wan")
    difference = {"diffusion_model.blocks.1.self_attn.o.diff": torch.full((256, 256), 0.01)}
    model = thyme.with_lora(thyme.model("wan"), models.lora(state, only="ffn") | difference)
    found = sampled(thyme.both(model, keep_exact="blocks.0.ffn"))
    assert found["Block linears"] == ["18 INT8", "2 exact, by keep_exact"]
    assert sorted(found["Weights with LoRAs or other patches"]) == [
        "1 merged into a copy of the INT8 weight, once a pass",
        "2 applied by ComfyUI, outside Thyme's INT8 layers",
        "2 as a 16-bit side branch beside the INT8 weight",
    ]


def test_layers_that_cannot_be_converted_give_their_reason(host, thyme, sampled):
    found = sampled(thyme.both(host.load("narrow", thyme.weights("wan", ffn=384))))
    assert found["Block linears"] == ["18 INT8", "2 not converted: their input width, 384, is no multiple of 256"]


def test_the_run_is_found_from_before_other_nodes_and_keeps_no_model_alive(thyme, report):
    patched = thyme.both(thyme.model("wan"))
    later = patched.clone()
    thyme.sample(later)
    thyme.sample(thyme.model("wan"))
    later = weakref.ref(later)
    gc.collect()
    assert later() is None
    assert report(patched)["Blocks"] == ["2 fused"]


def test_a_path_in_a_fallback_loses_its_folders(host, thyme, sampled):
    def complain(executor, *args, **kwargs):
        host.module("kernels.notices").notice(f"{ROOT / 'kernels' / 'broken.so'} does not load")
        return executor(*args, **kwargs)

    found = sampled(thyme.wrapped(thyme.both(thyme.model("wan")), complain))
    assert found["Fallbacks"] == [".../broken.so does not load"]


@pytest.mark.gpu
def test_a_run_below_an_earlier_peak_still_reports_its_own(host, thyme):
    model = thyme.both(host.load("wide-report", models.wan(1024, 4096, 2)))
    thyme.sample(model)
    torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
    size = (512, 512, 61)
    thyme.sample(model, size=size)
    memory = host.module("patches.report.record").last_run(model).memory
    torch.cuda.reset_peak_memory_stats()
    thyme.sample(model, size=size)
    true = host.module("patches.report.record").last_run(model).memory
    assert memory.peak_after == memory.peak_before
    assert memory.sampled - memory.held_before == pytest.approx(true.peak_after - true.held_before, rel=0.1)


@pytest.mark.parametrize(
    ("peak_before", "sampled", "expected"),
    [(2, 2, "2,048 MiB above the 1,024"), (3, 2, "1,024 MiB above the 1,024"), (3, 0, "not known")],
)
def test_a_peak_is_this_runs_only_if_the_run_raised_it(host, peak_before, sampled, expected):
    memory = host.module("patches.report.record").Memory(1 << 30, peak_before << 30, 3 << 30, sampled << 30)
    assert host.module("patches.report.text")._memory(memory)[0].startswith(expected)

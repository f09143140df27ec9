"""The guard, the stop at a NaN and the report, in WanVideoWrapper's sampler."""

import pytest
import torch

from harness import models
from harness.compare import relative_error


@pytest.fixture
def load(wrapper, host):
    def changed(name, state):
        return wrapper.load_file(host.put("diffusion_models", name, wrapper.state | state), 2)

    return changed


def test_a_block_with_outliers_moves_alone_in_each_run_and_the_report_says_so(wrapper, host, load):
    from comfy_execution.utils import CurrentNodeContext

    model = wrapper.both(load("wrapper-loud", models.with_outliers(wrapper.kept, block=1)))
    samples = []
    for prompt in ("first", "second"):
        with CurrentNodeContext(prompt, "sampler"):
            samples.append(wrapper.sample(model, size=(128, 128, 5), steps=2))
    assert torch.equal(*samples)
    report = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model.clone())[1]
    assert all(line in report for line in ("2 fused", "20 INT8", "moved blocks.1 to exact\n", "moved none"))


def test_a_nan_stops_sampling_and_names_its_block(wrapper, load):
    damaged = {"blocks.1.ffn.2.bias": wrapper.state["blocks.1.ffn.2.bias"] * torch.nan}
    with pytest.raises(RuntimeError, match=r"checkpoint's own blocks\.1\.ffn\.2\.bias"):
        wrapper.sample(wrapper.both(load("wrapper-damaged", damaged)), size=(64, 64, 5))


def test_a_step_that_was_over_budget_is_run_again(wrapper, load):
    loud = load("wrapper-loud", models.with_outliers(wrapper.kept, block=1))
    stock, guarded, unguarded = map(
        wrapper.sample, (loud, wrapper.attention(loud), wrapper.attention(loud, error_budget=0))
    )
    assert relative_error(guarded, stock) < 0.5 * relative_error(unguarded, stock)


@pytest.mark.parametrize("fused", [False, True])
def test_sparse_attention_begins_by_the_whole_schedule(wrapper, host, monkeypatch, fused):
    grouped, calls = host.module("kernels.sparse.grouped").GroupedKV, []
    monkeypatch.setattr(host.module("kernels.sparse"), "_is_faster", lambda *_: True)
    monkeypatch.setattr(grouped, "__init__", lambda *args, run=grouped.__init__: calls.append(1) or run(*args))
    model = wrapper.sparse(wrapper.linears(wrapper.model()) if fused else wrapper.model(), error_budget=0)
    wrapper.sample(model, size=(128, 128, 9), steps=5, end_step=3)
    first = len(calls) // 2
    wrapper.sample(model, size=(128, 128, 9), steps=5, start_step=3)
    assert (first, len(calls) // 2 - first) == (2, 2)

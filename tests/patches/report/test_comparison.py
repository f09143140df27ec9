import re

import pytest
import torch

from harness.host import conditioning
from harness.measure import GPU


@pytest.fixture
def compare(host, thyme):
    def run(family, model, baseline, **inputs):
        positive = conditioning(model, 16, torch.Generator().manual_seed(0))
        latent = host.empty_latent(model, thyme.sizes[family])
        with torch.inference_mode():
            return host.nodes.NODE_CLASS_MAPPINGS["ThymeCompare"].execute(model, baseline, positive, latent, **inputs)

    return run


@pytest.mark.parametrize(("family", "parts"), [("wan", 1), ("h3", 2)])
def test_it_gives_speed_memory_difference_kernels_and_both_previews(thyme, compare, family, parts):
    text, picture = compare(family, thyme.both(thyme.model(family)), thyme.model(family), turns=1)
    ratio, ours, theirs = map(float, re.match(r"(\S+) times .+: (\S+) s a step against (\S+) s", text).groups())
    assert ratio == pytest.approx(theirs / ours, rel=0.02, abs=0.01)
    differences = [float(each) for each in re.findall(r"latent: (\S+) \(relative", text)]
    assert len(differences) == parts
    assert all(0 < each < 0.05 for each in differences)
    assert f"attention kernels: {'thyme' if GPU else 'reference'}" in text
    assert "kernels: none of Thyme's" in text
    assert text.count("MiB inside a step") == 2 * GPU
    left, right = picture[0, :, :384], picture[0, :, -384:]
    assert 0 < (left - right).abs().mean() < 0.1 * left.std()


def test_the_models_take_turns_and_a_model_equals_itself(thyme, compare):
    order = []

    def named(name):
        return thyme.wrapped(thyme.model("wan"), lambda run, *a, **k: order.append(name) or run(*a, **k))

    text, _ = compare("wan", named("a"), named("b"), steps=2)
    assert "".join(order) == "aabbbbaa"
    assert "latent: 0.000" in text


def test_it_leaves_the_models_report_to_the_sampler(host, thyme, compare):
    model = thyme.both(thyme.model("wan"))
    thyme.sample(model)
    record = host.module("patches.report.record").last_run(model)
    compare("wan", model, thyme.model("wan"), steps=2, turns=1)
    assert host.module("patches.report.record").last_run(model) is record


def test_one_step_is_refused(thyme, compare):
    with pytest.raises(ValueError, match="at least 2"):
        compare("wan", thyme.model("wan"), thyme.model("wan"), steps=1)

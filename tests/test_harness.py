import os
from pathlib import Path

import pytest
import torch

from harness import ROOT, models
from harness.compare import relative_error

FAMILIES = [
    (models.wan, "WAN21"),
    (models.wan_i2v, "WAN21"),
    (models.wan_5b, "WAN22"),
    (models.h3, "MiniMaxH3"),
]
SIZE = (64, 64, 5)


def test_our_folders_shadow_nothing(host):
    assert Path(host.nodes.__file__).parent == host.path
    assert Path(host.module("kernels").__file__).parent == ROOT / "kernels"


@pytest.mark.parametrize(("make", "family"), FAMILIES)
def test_comfyui_samples_each_checkpoint_in_both_forms(host, make, family):
    state = make()
    plain, int8 = host.load("plain", state), host.load("int8", models.int8_convrot(state))
    assert type(plain.model).__name__ == family
    assert 0 < relative_error(host.sample(int8, SIZE), host.sample(plain, SIZE)) < 0.03


@pytest.mark.parametrize("make", [models.wan, models.h3])
def test_a_lora_moves_the_sample_and_leaves_its_base_alone(host, make):
    state = make()
    model = host.load("base", state)
    before = host.sample(model, SIZE)
    assert relative_error(host.sample(host.with_lora(model, "lora", models.lora(state)), SIZE), before) > 0.05
    assert torch.equal(host.sample(model, SIZE), before)


@pytest.mark.gpu
def test_the_host_has_the_allocator_that_main_py_chooses(host):
    from comfy.cli_args import args

    wanted = os.environ["PYTORCH_CUDA_ALLOC_CONF"].rpartition("backend:")[2]
    assert torch.cuda.get_allocator_backend() == wanted
    assert args.cuda_malloc == (wanted == "cudaMallocAsync")

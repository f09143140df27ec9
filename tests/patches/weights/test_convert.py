"""Where converted weights are kept."""

import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest
import torch

from harness import ROOT, models

CONVERTED_BYTES = 2 * (8 * 256 * 256 + 2 * 256 * 512)


@pytest.fixture
def machine(host, monkeypatch):
    """A function that sets the free RAM, swap and disk as conversion sees them."""
    convert = host.module("patches.weights.convert")

    def set_free(ram, disk=1 << 40, swap=0):
        readings = types.SimpleNamespace(available=ram, free=swap)
        seen = types.SimpleNamespace(virtual_memory=lambda: readings, swap_memory=lambda: readings)
        monkeypatch.setattr(convert, "psutil", seen)
        monkeypatch.setattr(
            convert, "shutil", types.SimpleNamespace(disk_usage=lambda _: types.SimpleNamespace(free=disk))
        )

    return set_free


def backing_file(tensor):
    for each in psutil.Process().memory_maps(grouped=False):
        if tensor.data_ptr() in range(*(int(end, 16) for end in each.addr.split("-"))):
            return each.path
    return None


@pytest.mark.parametrize("mode", ["classic", pytest.param("dynamic", marks=pytest.mark.gpu)])
def test_with_little_ram_they_are_mapped_from_a_file_and_give_the_same_bits(host, thyme, machine, mode):
    import comfy.model_management
    import folder_paths

    lora, folder = models.lora(thyme.state("wan")), Path(folder_paths.get_temp_directory())
    expected = thyme.sample(thyme.with_lora(thyme.both(thyme.model("wan")), lora))
    machine(ram=CONVERTED_BYTES)
    model = thyme.offloaded(thyme.with_lora(thyme.both(thyme.load("wan")), lora), mode)
    for _ in range(2):
        assert torch.equal(thyme.sample(model), expected)
        comfy.model_management.unload_all_models()
    report = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]
    assert "0.0 GB of converted weights are mapped from a temporary file in .../temp" in report
    if psutil.LINUX:
        assert backing_file(thyme.during(model, lambda network, _: network.blocks[0].ffn[0].weight._qdata)).startswith(
            str(folder)
        )
        assert all(file.suffix == ".png" for file in folder.iterdir())  # other tests' previews


def test_with_enough_ram_no_file_is_made(thyme, machine, monkeypatch):
    machine(ram=4 * CONVERTED_BYTES)
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    assert thyme.sample(thyme.both(thyme.load("wan"))).isfinite().all()


def test_with_a_full_disk_they_stay_in_ram_if_they_fit(thyme, machine, notices):
    machine(ram=CONVERTED_BYTES // 2, swap=CONVERTED_BYTES, disk=CONVERTED_BYTES)
    thyme.both(thyme.load("wan"))
    assert "no file can be mapped" in notices()


def test_with_neither_the_error_comes_before_any_work(thyme, machine, conversions):
    machine(ram=CONVERTED_BYTES // 2, disk=CONVERTED_BYTES)
    with pytest.raises(OSError, match=r"Nothing was converted.*--temp-directory"):
        thyme.both(thyme.load("wan"))
    assert not conversions


CRASH = """
import os, sys, types
sys.path.insert(0, sys.argv[1])
from harness import host, models
started = host.start()
import folder_paths
folder_paths.set_temp_directory(sys.argv[2])
convert = started.module("patches.weights.convert")
convert._RAM_SHARE = 0
convert.mmap = types.SimpleNamespace(mmap=lambda file, _: os._exit(7 if os.fstat(file).st_size else 1))
started.node("ThymeConvRotPatch", started.load("wan", models.wan()))
"""


@pytest.mark.exhaustive
def test_a_crash_leaves_nothing_behind(tmp_path):
    folder = tmp_path / "dépôt temporaire"
    assert subprocess.run([sys.executable, "-c", CRASH, ROOT, folder], check=False).returncode == 7
    assert all(file.suffix == ".png" for file in folder.iterdir())  # other tests' previews

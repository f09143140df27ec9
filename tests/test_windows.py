"""What only Windows shows. `python dev.py windows` runs these under Wine, with others that touch the system."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfy_thyme.kernels import catalog
from harness import ROOT, models

pytestmark = pytest.mark.skipif(os.name != "nt", reason="needs Windows, or `dev.py windows`")
portable = pytest.mark.skipif(not any(Path(sys.prefix).glob("*._pth")), reason="needs the portable build's Python")


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )


@portable
def test_this_python_ignores_pythonpath_and_the_current_folder(tmp_path):
    (tmp_path / "beside.py").touch()
    assert "No module named 'beside'" in python("-c", "import beside", cwd=tmp_path, PYTHONPATH=str(tmp_path)).stderr


@portable
def test_dev_py_points_it_to_doctor(tmp_path):
    result = python(shutil.copy(ROOT / "dev.py", tmp_path), "demo", cwd=tmp_path)
    assert result.returncode == 1
    assert f'"{tmp_path}" doctor' in result.stderr


def test_doctor_compiles_every_kernel_of_an_rtx_40_into_a_folder_beyond_the_code_page(tmp_path):
    result = python(
        ROOT, "doctor", "--json", "--compile", "sm_89", cwd=tmp_path, THYME_CACHE_DIR=r"%CD2%\李 é", CD2=str(tmp_path)
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (compiled,) = json.loads(result.stdout)["compiled"]
    assert len(compiled["kernels"]) == len(catalog.variants(89))
    assert len(list((tmp_path / "李 é").iterdir())) >= len(compiled["kernels"])


@pytest.fixture
def save(host):
    """A function that runs Save, and gives its file."""

    @torch.inference_mode()
    def run(model):
        text = host.nodes.NODE_CLASS_MAPPINGS["ThymeSaveCheckpoint"].execute(model, "held").ui.value
        return Path(host.nodes.folder_paths.get_output_directory(), text.split()[1])

    return run


def test_a_source_that_is_mapped_stays_in_place_and_is_saved_whole(host, save):
    state = models.wan(layers=1)
    model = host.load("mapped", state)
    source = Path(model.cached_patcher_init[1][0])
    mapping = load_file(source)
    save_file({key: value + 1 for key, value in state.items()}, source.with_suffix(".new"))
    with pytest.raises(PermissionError):
        source.with_suffix(".new").replace(source)
    assert torch.equal(load_file(save(model))["head.head.weight"], mapping["head.head.weight"])


def test_save_holds_neither_its_source_nor_its_file(host, save):
    model = host.load("let go", models.cast(models.wan(layers=1), torch.float8_e4m3fn), "fp8_e5m2")  # so, a copy
    for path in (save(model), Path(model.cached_patcher_init[1][0])):
        path.unlink()
        assert not path.exists()

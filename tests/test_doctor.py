import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from comfy_thyme.doctor import cli, compiling
from comfy_thyme.kernels import attention, catalog, jit, linear
from comfy_thyme.kernels.cards import shared_limit
from harness import ROOT


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctor") / "Mes Téléchargements" / "Thyme-main (1)"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "tests"))
    return folder


@pytest.fixture
def one_kernel(monkeypatch):
    """Cuts the catalogue to its first kernel. The kernels' own tests compile the rest."""
    variants = catalog.variants
    monkeypatch.setattr(catalog, "variants", lambda arch: variants(arch)[:1])


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_runs_by_path_in_isolated_mode_from_an_awkward_folder(clone, tmp_path):
    result = python("-I", clone, "doctor", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["versions"]["torch"] == torch.__version__
    assert f'version = "{found["versions"]["thyme"]}"' in (ROOT / "pyproject.toml").read_text("utf-8")
    states = found["devices"][0]["backends"]
    assert [state["name"] for state in states] == [backend.name for backend in attention.BACKENDS + linear.BACKENDS]
    assert all(state["reason"] for state in states)


def test_never_imports_comfyui_even_where_it_could(host, clone):
    result = python("-X", "importtime", clone, "doctor", cwd=host.path, PYTHONPATH=str(host.path))
    assert result.returncode == 0, result.stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"comfy", "comfy_api", "comfy_extras", "folder_paths", "nodes"}


def test_a_python_without_torch_gets_the_cure(clone, tmp_path):
    # The portable build's Python has its packages even with -S.
    run = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    result = python("-I", "-S", "-c", run, clone, "doctor", cwd=tmp_path)
    assert result.returncode == 1
    assert "the Python that ComfyUI uses" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_says_why_a_backend_is_unavailable(capsys):
    assert cli.main(["doctor"]) == 0
    lines = [line.split(maxsplit=3) for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    states = {(operation, name): (state, reason) for operation, name, state, reason in lines}
    assert states["attention", "reference"] == ("available", "only by name")
    ours = [state for (_, name), state in states.items() if name.startswith("thyme")]
    assert ours
    assert all(state == "unavailable" and "NVIDIA GPU" in reason for state, reason in ours)


@pytest.mark.parametrize(
    ("text", "archs"),
    [
        ("sm_86", [86]),
        ("SM86", [86]),
        ("8.6", [86]),
        ("sm_90a", [90]),
        ("compute_120", [120]),
        ("12.0", [120]),
        ("80, sm89;12.0,", [80, 89, 120]),
    ],
)
def test_reads_archs_as_people_type_them(text, archs):
    assert cli.parse_archs(text) == archs


@pytest.mark.parametrize("text", ["4090", "ampere", "gfx1100", "8", "8.6.1", ","])
def test_what_is_no_arch_is_refused_with_an_example(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "--compile", text])
    assert "sm_86" in capsys.readouterr().err


@pytest.mark.usefixtures("one_kernel")
def test_compiles_each_named_arch_once(capsys):
    assert cli.main(["doctor", "--json", "--compile", "sm_86,12.0", "SM86"]) == 0
    compiled = json.loads(capsys.readouterr().out)["compiled"]
    assert [result["arch"] for result in compiled] == [86, 120]
    for result in compiled:
        (kernel,) = result["kernels"]
        assert 0 < kernel["registers"] <= 255
        assert kernel["spill_bytes"] == 0


@pytest.mark.parametrize(("arch", "reason"), [("7.5", "sm80"), ("sm_999", "does not know sm999")])
def test_an_arch_without_kernels_fails_with_the_reason(arch, reason, capsys):
    assert cli.main(["doctor", "--compile", arch]) == 1
    assert reason in capsys.readouterr().out


def test_a_kernel_over_its_archs_shared_memory_is_a_fault():
    variant = catalog.variants(86)[0]._replace(shared_bytes=shared_limit(86) + 1)
    assert "shared memory" in compiling.compile_one(variant, 86).fault


def test_a_kernel_that_does_not_build_is_a_fault():
    assert "csrc/absent.cu" in compiling.compile_one(jit.Variant("absent", (), 32, 0), 86).fault

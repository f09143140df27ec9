import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from comfy_thyme.kernels import dispatch, int8_linear, linear, notices, quantize_rows, quantize_weight
from comfy_thyme.kernels.backend import HALF_DTYPES
from comfy_thyme.kernels.cards import Card
from comfy_thyme.kernels.jit import SOURCE_DIR
from comfy_thyme.kernels.linear import extension, quantize
from comfy_thyme.kernels.linear.operands import ACTIVATIONS, Rows
from comfy_thyme.kernels.linear.reference import ReferenceLinear

RTX_4090 = Card("cuda", "RTX 4090", 89, 128)


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {', '.join(tools)}")


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True)


@pytest.fixture
def toolkit(monkeypatch):
    """Torch takes the toolkit to be beside `nvcc`, which may be only a wrapper."""
    if not torch.version.cuda:
        pytest.skip("needs a CUDA build of PyTorch to link against")
    top = re.search(r"TOP=(.+)", run("nvcc", "--dryrun", "-c", "empty.cu").stderr)[1]
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(Path(top).resolve()))


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("THYME_CACHE_DIR", str(tmp_path / "cache"))
    extension.entry_points.cache_clear()
    yield
    extension.entry_points.cache_clear()


@pytest.fixture
def pretend_card(monkeypatch, tmp_path, unbuilt, fresh_dispatch, waive_trials):
    """An NVIDIA card with a toolkit, on which only the library stands before `reference`."""
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for module in (dispatch, extension):
        monkeypatch.setattr(module, "card_of", lambda _: RTX_4090)
    kept = {name: linear.dispatcher.backends[name] for name in ("thyme-extension", "reference")}
    monkeypatch.setattr(linear.dispatcher, "backends", kept)
    waive_trials()


@needs("clang", "lld-link", "llvm-readobj")
def test_a_dll_for_the_msvc_target_exports_every_entry_point(tmp_path):
    for name in (f"{extension.LIBRARY}.cu", "export.h"):
        shutil.copy(SOURCE_DIR / name, tmp_path)
    # There is no CUDA runtime for Windows here, and the device code exports nothing.
    (tmp_path / "quantize_launch.cuh").write_text(
        "template <class... A> const char* launch_quantize(A...) { return 0; }"
    )
    source, objects, dll = (tmp_path / f"{extension.LIBRARY}.{suffix}" for suffix in ("cu", "obj", "dll"))
    run("clang", "--target=x86_64-pc-windows-msvc", "-x", "c++", "-std=c++17", "-c", source, "-o", objects)
    run("lld-link", "/dll", "/noentry", "/nodefaultlib", objects, f"/out:{dll}")
    exported = re.findall(r"Name: (\S+)", run("llvm-readobj", "--coff-exports", dll).stdout)
    assert sorted(exported) == sorted(extension.SIGNATURES)


def failed_build(library):
    raise RuntimeError(
        "Error building extension: [1/2] nvcc -c\nFAILED: a.o\nnvcc fatal : Cannot find compiler 'cl.exe'"
    )


def damaged_library(library):
    library.write_bytes(b"not a library")


def incomplete_library(library):
    source = library.with_suffix(".cpp")
    source.write_text('#include "export.h"\nTHYME_EXPORT const char* thyme_check() { return nullptr; }')
    run("c++", "-shared", "-fPIC", f"-I{SOURCE_DIR}", source, "-o", library)


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (failed_build, "did not build.*Cannot find compiler 'cl.exe'.*MSVC"),
        (damaged_library, "does not load"),
        pytest.param(incomplete_library, "lacks an entry point.*thyme_quantize", marks=needs("c++")),
    ],
)
def test_a_failure_falls_back_with_its_reason_after_one_try(pretend_card, monkeypatch, tmp_path, outcome, reason):
    builds = []

    def load(name, sources, *, build_directory, **_):
        builds.append(Path(build_directory) / f"{name}.so")
        outcome(builds[-1])
        return str(builds[-1])

    monkeypatch.setattr(cpp_extension, "load", load)
    for width in (256, 512):
        x = torch.randn(5, width, dtype=torch.bfloat16)
        found = quantize_rows(x, activation="gelu_tanh")
        assert all(map(torch.equal, found, ReferenceLinear().quantize(Rows(x, "gelu_tanh"))))
    (message,) = notices.recorded()
    assert re.search(f"runs on reference, not on thyme .*{reason}", message)
    assert len(builds) == 1
    assert list((tmp_path / "cache").iterdir()) == []


def test_asking_whether_it_can_run_builds_nothing(pretend_card, monkeypatch, tmp_path):
    assert extension.ExtensionLinear().unavailable(RTX_4090) is None
    assert not (tmp_path / "cache").exists()
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no nvcc" in extension.ExtensionLinear().unavailable(RTX_4090)


@pytest.mark.parametrize("count", [0, 1, 33, 8200])
def test_the_integer_product_is_exact(count):
    codes, weight = (torch.randint(-128, 128, (rows, 256), dtype=torch.int8) for rows in (count, 16))
    assert torch.equal(extension.ExtensionLinear().integer_product(codes, weight), codes.int() @ weight.int().T)


@needs("nvcc", "ninja")
def test_a_real_build_opens_is_kept_and_leaves_the_environment_alone(toolkit, unbuilt, monkeypatch):
    environment = dict(os.environ)
    built = extension.entry_points(89)
    assert set(built) == set(extension.SIGNATURES), built
    assert dict(os.environ) == environment
    extension.entry_points.cache_clear()
    monkeypatch.delattr(cpp_extension, "load")
    assert set(extension.entry_points(89)) == set(extension.SIGNATURES)


@pytest.fixture
def built(request):
    """A machine without a toolkit can use a library that THYME_CACHE_DIR already holds."""
    if shutil.which("nvcc"):
        request.getfixturevalue("toolkit")
    found = extension.entry_points(dispatch.card_of(torch.device("cuda", 0)).arch)
    if isinstance(found, str) and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    assert not isinstance(found, str), found
    request.getfixturevalue("monkeypatch").setattr(extension, "toolkit_fault", lambda: None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_library_matches_nvrtc_bit_for_bit(built, dtype, activation):
    for width in (512, 5120, 28672):
        x = torch.randn(67 * width + 1, dtype=dtype, device="cuda")[1:].view(67, width)
        x[3] = 0
        found = quantize_rows(x, activation=activation, backend="thyme-extension")
        assert all(map(torch.equal, found, quantize.quantize(Rows(x, activation))))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 17, 8200])
def test_the_whole_layer_is_right_on_a_side_stream(built, count):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, weight = (torch.randn(rows, 1024, dtype=torch.bfloat16, device="cuda") for rows in (count, 264))
        found = int8_linear(x, *quantize_weight(weight), backend="thyme-extension")
        exact = x.float() @ weight.float().T
        assert (found - exact).norm() < 0.02 * exact.norm()

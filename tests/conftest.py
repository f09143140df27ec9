import collections
import gc
import importlib
import os
import sys
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # each worker has one core

# For the workers and their children. glibc would map each large tensor afresh, which costs more than its arithmetic.
os.environ.setdefault("GLIBC_TUNABLES", f"glibc.malloc.mmap_threshold={1 << 30}:glibc.malloc.trim_threshold={1 << 30}")

# Importing the harness registers `comfy_thyme`, and takes the root off the path again. It comes before PyTorch,
# whose allocator it chooses.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
harness_host = importlib.import_module("harness.host")

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
# It would parse all of ComfyUI for constants to try, and the examples would depend on what a worker has imported.
providers._get_local_constants = providers.Constants


GPU = harness_host.torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that take minutes, as CI does")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Workers would fight for a card's memory, and disturb each other's trials."""
    return 0 if GPU else min(os.cpu_count(), 4)


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and not GPU:
        item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
    if item.get_closest_marker("exhaustive") and not item.config.getoption("exhaustive"):
        item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))
    reasons = "".join(mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    if {"checkout", "wrapper"} & set(item.fixturenames) or "needs THYME_" in reasons:
        item.add_marker("peers")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("skipped")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:5}  {reason}")


@pytest.fixture(scope="session", autouse=True)
def scratch_kernel_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless THYME_CACHE_DIR asks for a particular one."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ.setdefault("THYME_CACHE_DIR", str(shared / "thyme-cache"))


@pytest.fixture(scope="session")
def host():
    """A real ComfyUI with the pack installed. `host.module("patches.models.wan")` reaches the copy that it loaded."""
    started = harness_host.start()
    gc.freeze()  # ComfyUI often collects garbage, and would go through all of its modules each time
    return started


@pytest.fixture
def notices(host, monkeypatch):
    """A function that gives everything that Thyme has told the user in this test."""
    module = host.module("kernels.notices")
    monkeypatch.setattr(module, "_recorded", [])
    return lambda: "\n".join(module.recorded())

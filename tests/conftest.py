import importlib
import os
import sys
from pathlib import Path

import hypothesis
import pytest

# Importing the harness registers `comfy_thyme`, and takes the root off the path again. It comes before PyTorch,
# whose allocator it chooses.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
harness_host = importlib.import_module("harness.host")

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    if not harness_host.torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def scratch_kernel_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless THYME_CACHE_DIR asks for a particular one."""
    os.environ.setdefault("THYME_CACHE_DIR", str(tmp_path_factory.mktemp("thyme-cache")))


@pytest.fixture(scope="session")
def host():
    """A real ComfyUI with the pack installed. `host.module("patches.models.wan")` reaches the copy that it loaded."""
    return harness_host.start()


@pytest.fixture
def notices(host, monkeypatch):
    """A function that gives everything that Thyme has told the user in this test."""
    module = host.module("kernels.notices")
    monkeypatch.setattr(module, "_recorded", [])
    return lambda: "\n".join(module.recorded())

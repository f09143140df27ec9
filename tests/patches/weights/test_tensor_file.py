import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.uint8, torch.int64]
LAYOUTS = st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 5), max_size=3))


@pytest.fixture(scope="module")
def write_new(host):
    return host.module("patches.weights.tensor_file").write_new


@given(st.dictionaries(st.text(min_size=1), LAYOUTS, min_size=1), st.dictionaries(st.text(), st.text()))
def test_the_library_reads_back_whatever_was_written(write_new, layouts, metadata):
    generator = torch.Generator().manual_seed(0)
    state = {key: (torch.rand(shape, generator=generator) * 100).to(dtype) for key, (dtype, shape) in layouts.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = write_new([Path(folder, "a")], state, reversed(state.items()), metadata)
        with safe_open(path, "pt") as file:
            assert (file.metadata() or {}, set(file.keys())) == (metadata, set(state))
            for key, tensor in state.items():
                assert file.get_tensor(key).dtype == tensor.dtype
                assert torch.equal(file.get_tensor(key).float(), tensor.float())


def test_a_file_that_appears_while_writing_is_kept(write_new, tmp_path):
    def tensors():
        (tmp_path / "a").write_text("theirs")
        yield "x", torch.ones(3)

    assert write_new([tmp_path / "a", tmp_path / "b"], {"x": torch.ones(3)}, tensors(), {}) == tmp_path / "b"
    assert (tmp_path / "a").read_text() == "theirs"


def test_too_little_room_is_an_error_before_any_work(write_new, tmp_path):
    plan = {"x": torch.empty(shutil.disk_usage(tmp_path).total, device="meta")}
    with pytest.raises(OSError, match="GB free"):
        write_new([tmp_path / "a"], plan, [], {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tensors", [[], [("x", torch.ones(4))]])
def test_tensors_that_differ_from_the_plan_leave_nothing(write_new, tmp_path, tensors):
    with pytest.raises(ValueError, match="planned"):
        write_new([tmp_path / "a"], {"x": torch.ones(3)}, tensors, {})
    assert not list(tmp_path.iterdir())

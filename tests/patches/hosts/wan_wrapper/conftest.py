"""The real WanVideoWrapper, from THYME_WRAPPER_PATH. These tests run on our kernels on a GPU, else on `reference`."""

import functools
import itertools

import pytest
import torch

from harness import models
from harness.wiring import Wiring
from harness.wrapper import SMALL_BLOCKS, SMALL_WIDTH, VARIABLE, WrapperNodes, checkout

BLOCKS = 2  # only the first few are kept, to save time


class Wrapper(Wiring, WrapperNodes):
    """The wrapper's nodes and ours, as a user wires them."""

    def __init__(self, host):
        super().__init__(host)
        self.state = models.cast(models.wan(SMALL_WIDTH, layers=SMALL_BLOCKS), torch.bfloat16)
        self.kept = {name: value for name, value in self.state.items() if _is_kept(name)}
        self.file = functools.cache(self._file)
        self.model = functools.cache(self.load)
        self.stock = functools.cache(lambda: self.sample(self.load()))
        self._names = (f"wrapper-lora-{number}" for number in itertools.count())

    def _file(self, form):
        if form == "gguf":
            return _write_gguf(self.host.base_directory / "models" / "diffusion_models" / "wrapper.gguf", self.kept)
        if form == "i2v":
            return self.host.put("diffusion_models", "wrapper-i2v", models.wan_i2v(SMALL_WIDTH, layers=BLOCKS))
        if form == "vace":
            return self.host.put("diffusion_models", "wrapper-vace", _with_vace(self.kept))
        state = models.scaled_fp8(self.state) if form == "scaled" else dict(self.state)
        for layer in models.block_linears(state) if form == "fp8" else ():
            state[f"{layer}.weight"] = state[f"{layer}.weight"].to(torch.float8_e4m3fn)
        return self.host.put("diffusion_models", f"wrapper-{form}", state)

    def load(self, form="plain", **inputs):
        model = self.load_file(self.file(form), BLOCKS, **inputs)
        if form == "vace":
            del model.model.diffusion_model.vace_blocks[1:]
        return model

    def lora(self, state=None, strength=1.0, merge=False, previous=None):
        name = self.host.put("loras", next(self._names), state or models.lora(self.kept))
        return self.node(
            "WanVideoLoraSelect", lora=name, strength=strength, unique_id=None, merge_loras=merge, prev_lora=previous
        )

    def with_lora(self, model, lora):
        return self.node("WanVideoSetLoRAs", model=model, lora=lora)


def _is_kept(name):
    return not name.startswith("blocks.") or int(name.split(".")[1]) < BLOCKS


def _with_vace(state):
    """One VACE block, made of the second block's weights."""
    vace = {name.replace("blocks.1.", "vace_blocks.0."): state[name] for name in state if name.startswith("blocks.1.")}
    for part in ("weight", "bias"):
        vace[f"vace_blocks.0.before_proj.{part}"] = state[f"blocks.0.self_attn.q.{part}"]
        vace[f"vace_blocks.0.after_proj.{part}"] = state[f"blocks.0.self_attn.k.{part}"]
    vace["vace_patch_embedding.weight"] = state["patch_embedding.weight"].repeat(1, 6, 1, 1, 1) / 3
    vace["vace_patch_embedding.bias"] = state["patch_embedding.bias"]
    return state | {name: tensor.clone() for name, tensor in vace.items()}


def _write_gguf(path, state):
    import gguf

    path.parent.mkdir(parents=True, exist_ok=True)
    writer, kind = gguf.GGUFWriter(path, "wan"), gguf.GGMLQuantizationType.Q8_0
    quantized = {f"{layer}.weight" for layer in models.block_linears(state)}
    for name, tensor in state.items():
        if name in quantized:
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.name


@pytest.fixture(scope="session")
def wrapper(request):
    if checkout() is None:
        pytest.skip(f"needs {VARIABLE} to point at a checkout of WanVideoWrapper")
    return Wrapper(request.getfixturevalue("host"))


@pytest.fixture
def fused(host, monkeypatch):
    """The blocks that have run fused, in order."""
    seen, wrapper = [], host.module("patches.hosts.wan_wrapper.family").Wrapper

    def run(self, forward, *args, run=wrapper.run):
        seen.extend([forward.module] * (forward.level == "block"))
        return run(self, forward, *args)

    monkeypatch.setattr(wrapper, "run", run)
    return seen


@pytest.fixture
def calls(host, monkeypatch):
    """A function that starts recording the arguments of a function of ours, and gives the list of them."""

    def record(module, name):
        seen, owner = [], host.module(module)
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: seen.append(args) or function(*args, **kwargs))
        return seen

    return record

"""The real WanVideoWrapper, from THYME_WRAPPER_PATH. These tests run on `auto` on a GPU, else on `reference`."""

import asyncio
import functools
import itertools
import os
from pathlib import Path

import pytest
import torch

from harness import models
from harness.measure import GPU

BACKEND = "auto" if GPU else "reference"
# Its loader gives an unknown width 12 heads and 30 blocks. Only the first few are kept, to save time.
WIDTH, LOADED_BLOCKS, BLOCKS = 768, 30, 2


class Wrapper:
    """The wrapper's nodes and ours, as a user wires them."""

    def __init__(self, host):
        self.host = host
        self.state = models.cast(models.wan(WIDTH, layers=LOADED_BLOCKS), torch.bfloat16)
        self.kept = {name: value for name, value in self.state.items() if _is_kept(name)}
        self.file = functools.cache(self._file)
        self.model = functools.cache(self.load)
        self.stock = functools.cache(lambda: self.sample(self.load()))
        self._names = (f"wrapper-lora-{number}" for number in itertools.count())

    @torch.inference_mode()
    def node(self, node_id, **inputs):
        node = self.host.nodes.NODE_CLASS_MAPPINGS[node_id]
        return getattr(node(), node.FUNCTION)(**inputs)[0]

    def _file(self, form):
        if form == "gguf":
            return _write_gguf(self.host.base_directory / "models" / "diffusion_models" / "wrapper.gguf", self.kept)
        if form == "i2v":
            return self.host.put("diffusion_models", "wrapper-i2v", models.wan_i2v(WIDTH, layers=BLOCKS))
        state = dict(self.state)
        for layer in models.block_linears(state) if form != "plain" else ():
            weight = state[f"{layer}.weight"].float()
            if form == "scaled":
                state[f"{layer}.scale_weight"] = scale = weight.abs().max().reshape(1) / 448
                weight = weight / scale
            state[f"{layer}.weight"] = weight.to(torch.float8_e4m3fn)
        return self.host.put("diffusion_models", f"wrapper-{form}", state)

    def load(self, form="plain", **inputs):
        defaults = {"base_precision": "fp16", "quantization": "disabled", "load_device": "offload_device"}
        model = self.node("WanVideoModelLoader", model=self.file(form), **defaults | inputs)
        del model.model.diffusion_model.blocks[BLOCKS:]
        return model

    def lora(self, state=None, strength=1.0, merge=False, previous=None):
        name = self.host.put("loras", next(self._names), state or models.lora(self.kept))
        return self.node(
            "WanVideoLoraSelect", lora=name, strength=strength, unique_id=None, merge_loras=merge, prev_lora=previous
        )

    def with_lora(self, model, lora):
        return self.node("WanVideoSetLoRAs", model=model, lora=lora)

    def select(self, model, attention=BACKEND):
        return self.host.node("ThymeBackendSelector", model, attention=attention, linear=BACKEND)

    def attention(self, model, backend=BACKEND, **inputs):
        return self.host.node("ThymeSagePatch", self.select(model, backend), **inputs)

    def linears(self, model, **inputs):
        return self.host.node("ThymeConvRotPatch", self.select(model), **inputs)

    def both(self, model, **inputs):
        return self.attention(self.linears(model, **inputs))

    def sample(self, model, prompts=1, **inputs):
        """320 tokens: three chunks of 128, the last one ragged."""
        generator = torch.Generator().manual_seed(0)
        negative, *positive = torch.randn(1 + prompts, 16, models.WAN_TEXT_WIDTH, generator=generator)
        defaults = {
            "image_embeds": self.node("WanVideoEmptyEmbeds", width=128, height=128, num_frames=17),
            "text_embeds": {"prompt_embeds": positive, "negative_prompt_embeds": [negative]},
            "steps": 1,
            "cfg": 1.0,
            "shift": 5.0,
            "seed": 1,
            "scheduler": "euler",
            "riflex_freq_index": 0,
            "rope_function": "comfy",
        }
        return self.node("WanVideoSampler", model=model, **defaults | inputs)["samples"]


def _is_kept(name):
    return not name.startswith("blocks.") or int(name.split(".")[1]) < BLOCKS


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
    path = os.environ.get("THYME_WRAPPER_PATH")
    if not path:
        pytest.skip("needs THYME_WRAPPER_PATH to point at a checkout of WanVideoWrapper")
    host = request.getfixturevalue("host")
    import server

    # The wrapper's previews want ComfyUI's server object. It is never started.
    loop = asyncio.new_event_loop()
    server.PromptServer(loop)
    host.install(Path(path))
    yield Wrapper(host)
    loop.close()


@pytest.fixture
def calls(host, monkeypatch):
    """A function that starts recording the arguments of a function of ours, and gives the list of them."""

    def record(module, name):
        seen, owner = [], host.module(module)
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: seen.append(args) or function(*args, **kwargs))
        return seen

    return record

"""On a GPU these tests run on our kernels under dynamic VRAM; without one, on `reference`."""

import collections
import functools
import itertools
import os
import re
from pathlib import Path

import pytest
import torch

from harness import models
from harness.host import conditioning
from harness.measure import GPU
from harness.wiring import Wiring

FLOAT32_LAYERS = re.compile(r"patch_|time_embedder|inv_freq|(video|audio)_out")


class Thyme(Wiring):
    """The nodes as a user wires them, and small models that tests share."""

    # 320 tokens of Wan and 300 of H3: three chunks of 128, the last one ragged.
    sizes = {"wan": (128, 128, 17), "wan_i2v": (128, 128, 17), "wan_5b": (256, 256, 17), "h3": (192, 192, 22)}  # noqa: RUF012

    def __init__(self, host):
        self.host = host
        self.state = functools.cache(self.weights)
        self.model = functools.cache(self.load)
        self.stock = functools.cache(lambda family: self.sample(self.model(family)))
        self._names = (f"file-{number}" for number in itertools.count())

    def weights(self, family, **sizes):
        """In the types that the host will compute in: its clones without dynamic VRAM do not cast what they load."""
        import comfy.model_management

        supported = (
            [torch.bfloat16, torch.float32] if family == "h3" else [torch.float16, torch.bfloat16, torch.float32]
        )
        dtype = comfy.model_management.unet_dtype(supported_dtypes=supported)
        state = getattr(models, family)(**sizes)
        return {name: value if FLOAT32_LAYERS.search(name) else value.to(dtype) for name, value in state.items()}

    def load(self, family, form="plain"):
        state = self.state(family)
        return self.host.load(next(self._names), models.int8_convrot(state) if form == "int8" else state)

    def unguarded(self, model):
        return self.attention(self.linears(model, error_budget=0), error_budget=0)

    def with_lora(self, model, lora, strength=1.0):
        return self.host.with_lora(model, next(self._names), lora, strength)

    def sample(self, model, **options):
        family = {"MiniMaxH3": "h3", "WAN22": "wan_5b"}.get(type(model.model).__name__, "wan")
        return self.host.sample(model, **{"size": self.sizes[family], "steps": 1, "cfg": 1.0} | options)

    @torch.inference_mode()
    def sample_part(self, model, first, last, steps, latent=None, size=None):
        """Some of a schedule's steps, as one of two experts takes them. Gives the latent."""
        prompt = conditioning(model, 16, torch.Generator().manual_seed(0))
        family = "h3" if type(model.model).__name__ == "MiniMaxH3" else "wan"
        noise, latent = (
            "disable" if latent else "enable",
            latent or self.host.empty_latent(model, size or self.sizes[family]),
        )
        inputs = noise, 1, steps, 1.0, "euler", "simple", prompt, prompt, latent, first, last, "enable"
        return self.host.nodes.KSamplerAdvanced().sample(model, *inputs)[0]

    def during(self, model, action, **options):
        """The result of `action(network, transformer_options)`, run in the first forward of a real sampling run."""
        results = []

        def wrapper(executor, *args, **kwargs):
            if not results:
                results.append(action(executor.class_obj.diffusion_model, args[5]))
            return executor(*args, **kwargs)

        self.sample(self.wrapped(model, wrapper), **options)
        return results[0]

    def wrapped(self, model, wrapper, kind="apply_model"):
        model = model.clone()
        model.add_wrapper(kind, wrapper)
        return model

    def first_call(self, model, path, **options):
        """The arguments and the result of a module's first call in a real sampling run."""
        seen = []

        def wrapper(executor, *args, **kwargs):
            module = executor.class_obj.diffusion_model.get_submodule(path)
            with (
                module.register_forward_pre_hook(
                    lambda _, a, k: seen.extend([(a[0].clone(), *a[1:]), k]), with_kwargs=True
                ),
                module.register_forward_hook(lambda _, __, result: seen.append(result.clone())),
            ):
                return executor(*args, **kwargs)

        self.sample(self.wrapped(model, wrapper), **options)
        return seen[:3]

    def replay(self, model, path, args, kwargs):
        """What a module of this model gives for arguments that `first_call` recorded."""

        def call(network, options):
            own = {"transformer_options": options} if "transformer_options" in kwargs else {}
            return network.get_submodule(path)(args[0].clone(), *args[1:], **kwargs | own)

        return self.during(model, call)

    def offloaded(self, model, mode):
        """A clone that keeps none of its large weights on the card."""
        if mode == "dynamic" and not model.is_dynamic():
            pytest.skip("needs dynamic VRAM")

        def evict(executor, patcher, *args, **kwargs):
            result = executor(patcher, *args, **kwargs)
            if patcher.is_dynamic():
                vbar = patcher.model.dynamic_vbars[patcher.load_device]
                vbar.free_memory(1 << 40)
                vbar.set_watermark(0)
            else:
                patcher.partially_unload(patcher.offload_device, 1 << 40)
            return result

        with torch.inference_mode():
            return self.wrapped(model.clone(disable_dynamic=mode == "classic"), evict, "prepare_sampling")


@pytest.fixture(scope="session")
def thyme(host):
    return Thyme(host)


@pytest.fixture(scope="session")
def checkout():
    """A function that gives the folder of another node pack, and skips the test if its variable is not set."""
    return lambda variable: Path(os.environ.get(variable) or pytest.skip(f"needs {variable}, a checkout of that pack"))


@pytest.fixture(autouse=True)
def as_after_a_node(host):
    """ComfyUI's executor does this after each node that it runs."""
    yield
    import comfy.model_management
    import comfy.model_prefetch

    if GPU:
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy.model_management.reset_cast_buffers()


@pytest.fixture
def host_keeps_the_files_tensors(host, monkeypatch):
    """The host loads a model as it does under dynamic VRAM, without copying its weights, on any device."""
    from comfy.model_base import BaseModel

    load = BaseModel.load_model_weights
    monkeypatch.setattr(BaseModel, "load_model_weights", lambda *args, assign: load(*args, assign=True))


@pytest.fixture
def ran(host, monkeypatch):
    """How often each level of our forwards has run in the latest sampling run."""
    counts, comfy = collections.Counter(), host.module("patches.hosts.comfy.host").Comfy

    def run(self, forward, *args, run=comfy.run):
        counts.update([forward.level.lower()] * (forward.level != "outer"))
        return run(self, forward, *args)

    monkeypatch.setattr(comfy, "run", run)
    attention, session = host.module("kernels.attention"), host.module("patches.session").Session
    attend, begin = attention.attend, session.__init__
    monkeypatch.setattr(attention, "attend", lambda *a, **k: counts.update(["override"]) or attend(*a, **k))
    monkeypatch.setattr(session, "__init__", lambda *args: begin(*args) or counts.clear())
    return counts


@pytest.fixture
def chunk_rows(host, monkeypatch):
    """A function that caps the rows in a chunk, so that a small model has several."""
    return lambda rows: monkeypatch.setattr(host.module("patches.blocks.chunks"), "MOST_ROWS", rows)


@pytest.fixture
def crossings(thyme, monkeypatch):
    """A function that samples an offloaded model, and also gives the numbers of times that its linears were fetched."""
    import comfy.ops

    def sample(model, **options):
        counts, dynamic = collections.Counter(), model.is_dynamic()
        name = "cast_modules_with_vbar" if dynamic else "cast_bias_weight"
        fetch = getattr(comfy.ops, name)
        monkeypatch.setattr(
            comfy.ops, name, lambda s, *a, **k: counts.update(s if dynamic else [s]) or fetch(s, *a, **k)
        )
        result = thyme.sample(model, **options)
        with thyme.host.module("patches.hosts.comfy.loaded_layers").layers_in_place(model):
            layers = [layer for layer in model.model.diffusion_model.blocks.modules() if hasattr(layer, "in_features")]
        assert all(layer._v_signature is None if dynamic else layer.weight.is_cpu for layer in layers)
        return result, {counts[layer] for layer in layers}

    return sample


@pytest.fixture
def conversions(host, monkeypatch):
    """The paths of the layers that have been converted to INT8."""
    convert, paths = host.module("patches.hosts.comfy.convert"), []
    monkeypatch.setattr(convert, "_read", lambda *args, run=convert._read: paths.append(args[1]) or run(*args))
    return paths


@pytest.fixture
def memory_need(thyme, monkeypatch):
    """A function that samples a model, and gives the last need for working memory that the host was told of."""
    import comfy.model_management

    asked, load = [], comfy.model_management.load_models_gpu
    monkeypatch.setattr(
        comfy.model_management, "load_models_gpu", lambda *a, **k: asked.append(k["memory_required"]) or load(*a, **k)
    )

    def need(model):
        thyme.sample(model, size=(64, 64, 5))
        return asked[-1]

    return need

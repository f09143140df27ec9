"""The newest host records H3's allocations, with a scope for each block, and replays them in the next forward.

Memory must be freed in the scope that took it, or the run ends with "aimdo memory compile error".
"""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import models, weights


@pytest.fixture(params=["dense", "sparse", "moved", "merged"])
def model(request, thyme, monkeypatch):
    source = thyme.with_lora(thyme.model("h3"), models.lora(thyme.state("h3")))
    if request.param == "moved":  # its first forward is repeated
        return thyme.attention(thyme.linears(source), error_budget=1e-4)
    if request.param == "merged":
        return thyme.with_lora(thyme.unguarded(source), weights.lokr(thyme.state("h3")))
    if request.param == "dense":
        return thyme.both(source)
    monkeypatch.setattr(thyme.host.module("kernels.sparse"), "_is_faster", lambda *_: True)
    return thyme.sparse(thyme.both(source), start_percent=0, error_budget=1)


@contextlib.contextmanager
def scopes(network, enter):
    with contextlib.ExitStack() as hooks:
        for module, name in (*((block, "block") for block in network.blocks), (network.final_layer, None)):
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name) and None))
        yield


class Lifetimes(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.scope, self.made, self.strays = device, None, 0, {}

    def enter(self, name):
        self.scope = name and object()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(storage) for storage in self._storages((args, kwargs))}
        for storage in self._storages(result):
            if id(storage) not in given and storage.nbytes():
                self.made += 1
                self.strays[self.made] = str(function)
                weakref.finalize(storage, self._free, self.made, self.scope)
        return result

    def _storages(self, tree):
        plain = (each for each in tree_leaves(tree) if type(each) in (torch.Tensor, torch.nn.Parameter))
        return [each.untyped_storage() for each in plain if each.device == self.device]

    def _free(self, number, scope):
        if scope is self.scope:
            del self.strays[number]


def test_memory_is_freed_in_the_scope_that_took_it(thyme, model, ran):
    def wrapper(executor, *args, **kwargs):
        with scopes(executor.class_obj, lifetimes.enter), lifetimes:
            results = executor(*args, **kwargs)
        return [each.clone() for each in results]

    thyme.sample(model)  # tables and kernels that are made once a process
    thyme.host.module("kernels.linear.rotation").rotation.cache_clear()  # this one, each run must make in good time
    lifetimes = Lifetimes(model.load_device)
    thyme.sample(thyme.wrapped(model, wrapper, "diffusion_model"), steps=2)
    assert ran["block"] >= 4
    assert lifetimes.made > 100
    assert lifetimes.strays == {}


@pytest.mark.gpu
def test_h3_gives_the_same_bits_under_the_recorder(thyme, model, ran):
    recorder = pytest.importorskip("comfy_aimdo.malloc_graph", reason="needs comfy-aimdo 0.6")

    def wrapper(executor, *args, **kwargs):
        copies, broken = [torch.empty_like(each) for each in args[0]], []
        if graphs:
            graphs[0].push()
        else:
            graphs.append(recorder.record(torch.cuda.current_stream()))
        with scopes(executor.class_obj, lambda name: broken.append(graphs[0].iterate(name))):
            torch._foreach_copy_(copies, executor(*args, **kwargs))
        breaks.append(sum(broken) + graphs[0].pop())
        return copies

    if not model.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    graphs, breaks, expected = [], [], thyme.sample(model, steps=6)
    assert torch.equal(thyme.sample(thyme.wrapped(model, wrapper, "diffusion_model"), steps=6), expected)
    assert ran["block"] >= 12
    assert (breaks[-1], graphs[0].rogue_count) == (0, 0), breaks

"""The stacks of nodes that are compared, and the loading of the peers' packs."""

import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.host import Host, Model
from harness.measure import GPU

Node = tuple[str, dict[str, Any]]
FLOAT32 = "float32"  # a family's stack that is no peer: it comes last, and gives the others' errors against it


@dataclass(frozen=True)
class Stack:
    checkpoint: str
    nodes: tuple[Node, ...] = ()
    mma: bool = False  # with only the `mma.sync` kernels, as an RTX card has
    loader: dict[str, Any] = field(default_factory=dict)  # inputs of WanVideoWrapper's loader
    sampler: dict[str, Any] = field(default_factory=dict)  # and of its sampler

    def missing(self, host: Host) -> list[str]:
        if self.loader.get("attention_mode") == "sageattn" and importlib.util.find_spec("sageattention") is None:
            return ["sageattention"]
        return [node_id for node_id, _ in self.nodes if node_id not in host.nodes.NODE_CLASS_MAPPINGS]

    def apply(self, host: Host, model: Model) -> Model:
        for node_id, inputs in self.nodes:
            model = host.node(node_id, model, **inputs)
        if self.mma and GPU:  # the selector's menu has only their family
            return host.module("patches.apply").select_backends(model, "thyme-mma", "thyme-mma")
        return model


def _thyme(attention: str = "auto", linear: str = "auto", **sage_patch: str) -> tuple[Node, ...]:
    backends = {"attention": attention, "linear": linear} if GPU else {"attention": "reference", "linear": "reference"}
    return ("ThymeBackendSelector", backends), ("ThymeConvRotPatch", {}), ("ThymeSagePatch", sage_patch)


_KJ_SAGE: dict[str, tuple[Node, ...]] = {
    "h3": (("MiniMaxH3MemoryEfficientSageAttentionPatch", {}),),
    "wan": (("WanVideoMemoryEfficientSageAttentionPatch", {}),),
}
_KJ_CHUNKS: dict[str, tuple[Node, ...]] = {
    "h3": (("MiniMaxLowVRAMAttention", {"head_chunks": 8}), ("MiniMaxChunkFeedForward", {"chunks": 8})),
    "wan": (("WanChunkFeedForward", {"chunks": 8}),),
}
_KITCHEN: tuple[Node, ...] = (("ModelAttentionBackend", {"attention": "comfy kitchen attention"}),)
_ANY_SAGE: tuple[Node, ...] = (("PathchSageAttentionKJ", {"sage_attention": "auto"}),)
_LTX_SAGE: tuple[Node, ...] = (("LTX2MemoryEfficientSageAttentionPatch", {}),)


def _core_stacks(family: str) -> dict[str, Stack]:
    return {
        "stock": Stack("bf16"),
        "stock-int8": Stack("int8"),
        "kitchen": Stack("int8", _KITCHEN),
        "kj-sage-bf16": Stack("bf16", _KJ_SAGE[family]),
        "kj-chunks": Stack("int8", _KJ_SAGE[family] + _KJ_CHUNKS[family]),
        "kj-sage": Stack("int8", _KJ_SAGE[family]),
        "thyme": Stack("int8", _thyme()),
        "thyme-lowest": Stack("int8", _thyme(memory="lowest")),
        "thyme-accurate": Stack("int8", _thyme(precision="accurate")),
        "thyme-sage": Stack("int8", _thyme(attention="sage")),
        "thyme-bf16": Stack("bf16", _thyme()),
        "thyme-mma": Stack("int8", _thyme(), mma=True),
    }


def _family_stacks(sage: tuple[Node, ...], chunks: tuple[Node, ...] = ()) -> dict[str, Stack]:
    return {
        "stock": Stack("bf16"),
        "stock-int8": Stack("int8"),
        "kitchen": Stack("int8", _KITCHEN),
        "kj-sage": Stack("int8", sage),
        "kj-sage-fp8": Stack("fp8-matmul", sage),
        **({"kj-chunks": Stack("int8", sage + chunks)} if chunks else {}),
        "thyme": Stack("int8", _thyme()),
        "thyme-mma": Stack("int8", _thyme(), mma=True),
        FLOAT32: Stack("bf16", (("ModelComputeDtype", {"dtype": "fp32"}),)),
    }


_WRAPPER_SAGE = {"attention_mode": "sageattn", "rms_norm_function": "pytorch"}
_WRAPPER_FP8 = _WRAPPER_SAGE | {"quantization": "fp8_e4m3fn_scaled_fast"}
_WRAPPER_CHUNKS = {"rope_function": "comfy_chunked"}
_WRAPPER_COMPILE = {
    "backend": "inductor",
    "fullgraph": False,
    "mode": "default",
    "dynamic": False,
    "dynamo_cache_size_limit": 64,
    "dynamo_recompile_limit": 128,
    "compile_transformer_blocks_only": True,
    "force_parameter_static_shapes": False,
}

# By setup, in the order in which they run: the reference first, and the peers before Thyme, whose ratios need them.
STACKS: dict[str, dict[str, Stack]] = {
    "h3": _core_stacks("h3"),
    "wan": _core_stacks("wan"),
    "any": _family_stacks(_ANY_SAGE),
    "any-wan": _family_stacks(_ANY_SAGE, _KJ_CHUNKS["wan"]),
    "ltx2": _family_stacks(_LTX_SAGE, (("LTXVChunkFeedForward", {"chunks": 8}),)),
    "wan-fp8": {
        "stock": Stack("fp8"),
        "kj-chunks": Stack("fp8", _KJ_SAGE["wan"] + _KJ_CHUNKS["wan"]),
        "kj-sage": Stack("fp8", _KJ_SAGE["wan"]),
        "kj-chunks-matmul": Stack("fp8-matmul", _KJ_SAGE["wan"] + _KJ_CHUNKS["wan"]),
        "kj-sage-matmul": Stack("fp8-matmul", _KJ_SAGE["wan"]),
        "thyme": Stack("fp8-matmul", _thyme()),
    },
    "wrapper": {
        "stock": Stack("bf16"),
        "sage": Stack("bf16", loader=_WRAPPER_SAGE),
        "sage-chunks": Stack("bf16", loader=_WRAPPER_SAGE, sampler=_WRAPPER_CHUNKS),
        "sage-fp8": Stack("fp8-matmul", loader=_WRAPPER_FP8),
        "sage-fp8-chunks": Stack("fp8-matmul", loader=_WRAPPER_FP8, sampler=_WRAPPER_CHUNKS),
        "sage-fp8-compiled": Stack("fp8-matmul", loader=_WRAPPER_FP8 | {"compile_args": _WRAPPER_COMPILE}),
        "thyme": Stack("bf16", _thyme()),
    },
}


def install_peer(host: Host, path: Path) -> None:
    """A folder is loaded as a pack. From a single file, as of KJNodes, each node class is taken without its pack."""
    if path.is_dir():
        host.install(path)
        return
    host.do_without_server()
    for name, value in vars(_import_file(path)).items():
        if isinstance(value, type) and value.__module__ == path.stem and hasattr(value, "INPUT_TYPES"):
            host.nodes.NODE_CLASS_MAPPINGS[name] = value


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

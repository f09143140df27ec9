"""The stacks of nodes that are compared, and the loading of the peers' packs."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from harness.host import Host, Model
from harness.measure import GPU

Node = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Stack:
    checkpoint: str
    nodes: tuple[Node, ...] = ()

    def missing(self, host: Host) -> list[str]:
        return [node_id for node_id, _ in self.nodes if node_id not in host.nodes.NODE_CLASS_MAPPINGS]

    def apply(self, host: Host, model: Model) -> Model:
        for node_id, inputs in self.nodes:
            model = host.node(node_id, model, **inputs)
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


def stacks(family: str) -> dict[str, Stack]:
    """In the order in which they run: the reference first, and the peers before Thyme, whose ratios need them."""
    return {
        "stock": Stack("bf16"),
        "stock-int8": Stack("int8"),
        "kitchen": Stack("int8", (("ModelAttentionBackend", {"attention": "comfy kitchen attention"}),)),
        "kj-sage-bf16": Stack("bf16", _KJ_SAGE[family]),
        "kj-chunks": Stack("int8", _KJ_SAGE[family] + _KJ_CHUNKS[family]),
        "kj-sage": Stack("int8", _KJ_SAGE[family]),
        "thyme": Stack("int8", _thyme()),
        "thyme-lowest": Stack("int8", _thyme(memory="lowest")),
        "thyme-accurate": Stack("int8", _thyme(precision="accurate")),
        "thyme-sage": Stack("int8", _thyme(attention="sage")),
        "thyme-bf16": Stack("bf16", _thyme()),
    }


def install_peer(host: Host, path: Path) -> None:
    """A folder is loaded as a pack. From a single file, as of KJNodes, each node class is taken without its pack."""
    if path.is_dir():
        host.install(path)
        return
    for name, value in vars(_import_without_server(path)).items():
        if isinstance(value, type) and value.__module__ == path.stem and hasattr(value, "INPUT_TYPES"):
            host.nodes.NODE_CLASS_MAPPINGS[name] = value


def _import_without_server(path: Path) -> ModuleType:
    # KJNodes looks up ComfyUI's web server as it is imported, for previews, and a benchmark runs none.
    server = sys.modules.setdefault("server", ModuleType("server"))
    server.PromptServer = SimpleNamespace(instance=None)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

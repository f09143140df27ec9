"""Turns a saved workflow into the prompt that ComfyUI's frontend would queue, and runs that without a server."""

import json
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .host import Host

Prompt = dict[str, dict[str, Any]]

_WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3")
_SUBGRAPH_INPUT = -10


def prompt_of(host: Host, path: Path) -> Prompt:
    """Subgraphs are opened, one level deep. Nodes that this host lacks, such as notes, are left out."""
    workflow = json.loads(path.read_text("utf-8"))
    subgraphs = {each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", [])}
    links = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    prompt = _nodes(host, workflow["nodes"], links, "")
    for node in (node for node in workflow["nodes"] if node["type"] in subgraphs):
        graph, prefix = subgraphs[node["type"]], f"{node['id']}:"
        given = dict(
            zip(
                (each["name"] for each in graph["inputs"] if each["type"] in _WIDGETS),
                node["widgets_values"],
                strict=False,
            )
        )
        given |= _linked(node, links)
        inner = {
            link["id"]: given.get(graph["inputs"][link["origin_slot"]]["name"])
            if link["origin_id"] == _SUBGRAPH_INPUT
            else [f"{prefix}{link['origin_id']}", link["origin_slot"]]
            for link in graph["links"]
        }
        prompt |= _nodes(host, graph["nodes"], inner, prefix)
    return prompt


def _nodes(host: Host, nodes: list[dict[str, Any]], links: dict[int, Any], prefix: str) -> Prompt:
    prompt = {}
    for node in (node for node in nodes if node["type"] in host.nodes.NODE_CLASS_MAPPINGS):
        declared, names = host.nodes.NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES(), []
        for name, (kind, *options) in (declared["required"] | declared.get("optional", {})).items():
            if isinstance(kind, list) or kind in _WIDGETS:
                controlled = dict(*options).get("control_after_generate", name in ("seed", "noise_seed"))
                names += [name, None] if controlled else [name]
        widgets = {name: value for name, value in zip(names, node.get("widgets_values") or (), strict=False) if name}
        prompt[f"{prefix}{node['id']}"] = {"class_type": node["type"], "inputs": widgets | _linked(node, links)}
    return prompt


def _linked(node: dict[str, Any], links: dict[int, Any]) -> dict[str, Any]:
    values = {socket["name"]: links.get(socket["link"]) for socket in node.get("inputs", [])}
    return {name: value for name, value in values.items() if value is not None}


def insert_after(prompt: Prompt, node_id: str, class_type: str, **inputs: Any) -> str:
    """Puts a node between a model's output and all that read it, and gives its id."""
    added = f"{node_id}+{class_type}"
    for node in prompt.values():
        node["inputs"] = {
            name: [added, 0] if value == [node_id, 0] else value for name, value in node["inputs"].items()
        }
    prompt[added] = {"class_type": class_type, "inputs": {"model": [node_id, 0], **inputs}}
    return added


class Queue:
    """ComfyUI's own executor, with its cache from one prompt to the next."""

    def __init__(self) -> None:
        import execution

        no_server = SimpleNamespace(client_id=None, last_node_id=None, send_sync=lambda *_: None)
        self.executor = execution.PromptExecutor(no_server, execution.CacheType.CLASSIC, {"ram": 0, "ram_inactive": 0})

    def run(self, prompt: Prompt, outputs: list[str]) -> dict[str, Any]:
        """What the output nodes show, by their ids."""
        self.executor.execute(prompt, uuid.uuid4().hex, execute_outputs=outputs)
        for event, data in self.executor.status_messages:
            if event == "execution_error":
                raise RuntimeError(f"{data['node_type']}: {data['exception_message']}\n{''.join(data['traceback'])}")
        return self.executor.history_result["outputs"]

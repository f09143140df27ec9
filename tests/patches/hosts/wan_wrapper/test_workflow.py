import asyncio
import json

from harness import ROOT

WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3")


def test_the_example_workflow_validates_against_the_real_nodes(wrapper, host):
    import execution

    assert asyncio.run(host.nodes.load_custom_node(str(host.path / "comfy_extras" / "nodes_video.py")))
    workflow = json.loads((ROOT / "workflows" / "Wan 2.1 14B in WanVideoWrapper.json").read_text(encoding="utf-8"))
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        if node["type"] == "MarkdownNote":
            continue
        for file in node["properties"].get("models", ()):
            host.put(file["directory"], file["name"].removesuffix(".safetensors"), {})
        declared = host.nodes.NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()
        declared = declared["required"] | declared.get("optional", {})
        widgets = [name for name, (kind, *_) in declared.items() if isinstance(kind, list) or kind in WIDGETS]
        if "seed" in widgets:
            widgets.insert(widgets.index("seed") + 1, "control_after_generate")
        links = {socket["name"]: sources[socket["link"]] for socket in node["inputs"] if socket["link"]}
        assert links.keys() <= declared.keys()
        assert len(node["widgets_values"]) <= len(widgets)
        inputs = dict(zip(widgets, node["widgets_values"], strict=False)) | links
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    valid, _, _, errors = asyncio.run(execution.validate_prompt("prompt", prompt, None))
    assert (valid, errors) == (True, {})

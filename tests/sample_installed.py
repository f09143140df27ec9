"""Run by test_packaging.py: ComfyUI loads each folder that is named as a node pack, and samples through it."""

import json
import sys
from pathlib import Path

from harness import demo, models
from harness.compare import relative_error
from harness.host import Host, comfyui_path

SIZE = (64, 64, 5)


def sample_through(host, folder):
    registered = host.nodes.NODE_CLASS_MAPPINGS
    for name in [name for name in registered if name.startswith("Thyme")]:
        del registered[name]
    host.install(Path(folder))
    model = host.load("wan", models.wan(layers=1))
    patched = demo.patch(host, model)
    difference = relative_error(host.sample(patched, SIZE), host.sample(model, SIZE))
    return {
        "nodes": sorted(name for name in registered if name.startswith("Thyme")),
        "difference": difference,
        "report": registered["ThymeReport"].execute(patched)[1],
    }


if __name__ == "__main__":
    del sys.modules["comfy_thyme"]  # the checkout must not make up for what a copy lacks
    host = Host(comfyui_path())
    print(json.dumps([sample_through(host, folder) for folder in sys.argv[1:]]))

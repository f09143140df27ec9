"""Imports point down, and the host's modules and private state stay where the docs say."""

import ast
import re
import subprocess
import sys

import pytest

from harness import ROOT

HOST_FREE = ["kernels", "doctor", "patches/blocks", "patches/guard", "patches/vae"]
HOSTS_MODULES = re.compile(r"(comfy(?!_kitchen|_thyme)\w*|nodes|folder_paths|execution|server)(\.|$)")
PRIVATE = re.compile(r"_v(_\w+)?|_prefetch|_qdata|_params|_layout_cls|_full_precision_mm\w*|_pin_state")


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text("utf-8")))


def imported(path):
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


@pytest.mark.parametrize("folder", HOST_FREE)
def test_no_file_names_a_module_of_the_hosts(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert [(file.name, name) for file in files for name in imported(file) if HOSTS_MODULES.match(name)] == []


def test_the_blocks_and_the_guard_load_without_a_host():
    files = (file for folder in HOST_FREE[2:] for file in (ROOT / folder).glob("*.py"))
    modules = ", ".join(f"comfy_thyme.patches.{file.parent.name}.{file.stem}" for file in files)
    code = f"import sys, harness, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert [name for name in loaded.split() if HOSTS_MODULES.match(name) or ".patches.hosts" in name] == []


def test_the_hosts_private_state_is_read_in_one_folder():
    readers = {
        file.parent
        for file in (*(ROOT / "patches").rglob("*.py"), *(ROOT / "nodes").glob("*.py"))
        for node in nodes_of(file)
        if PRIVATE.fullmatch(str(getattr(node, "attr", getattr(node, "value", ""))))
    }
    assert readers == {ROOT / "patches" / "hosts" / "comfy"}

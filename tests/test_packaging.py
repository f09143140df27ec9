import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from harness import ROOT
from harness.host import comfyui_path

SHIPPED = ("csrc", "doctor", "kernels", "nodes", "patches", "web", "workflows")
NODES = sorted(path.stem for path in (ROOT / "web" / "docs").glob("*.md"))
LIST_NODES = """
import asyncio, json, sys
from comfy.cli_args import args
args.cpu, args.base_directory = True, sys.argv[1]
import nodes
asyncio.run(nodes.init_external_custom_nodes())
print(json.dumps(sorted(name for name in nodes.NODE_CLASS_MAPPINGS if name.startswith("Thyme"))))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, less what .gitignore keeps out."""
    path = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT, path, ignore=shutil.ignore_patterns(".git", ".dev", ".*_cache"), dirs_exist_ok=True)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        subprocess.run(["git", *author, *command], cwd=path, check=True, capture_output=True)
    return path


def test_the_wheel_holds_the_whole_pack_and_its_doctor_runs(tmp_path):
    source, site = tmp_path / "any name", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    files = [*source.glob("*.py"), *(path for folder in SHIPPED for path in (source / folder).rglob("*.*"))]
    build = ["wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", tmp_path, source]
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {f"comfy_thyme/{path.relative_to(source).as_posix()}" for path in files}
    assert "reference" in subprocess.check_output([sys.executable, "-m", "comfy_thyme", "doctor"], cwd=site, text=True)


def test_comfyui_finds_every_node_in_a_clone_under_any_name(repository, tmp_path):
    clone = tmp_path / "custom_nodes" / "Thymé 0.1 (copy)"
    subprocess.run(["git", "clone", "--quiet", repository.as_uri(), clone], check=True)
    output = subprocess.check_output([sys.executable, "-c", LIST_NODES, tmp_path], cwd=comfyui_path(), text=True)
    assert json.loads(output.splitlines()[-1]) == NODES


def test_the_requirements_pin_nothing_so_a_node_manager_moves_no_package():
    lines = (ROOT / "requirements.txt").read_text("utf-8").splitlines()
    requirements = [line for line in lines if not line.startswith("#")]
    assert "torch" in requirements
    assert all(re.fullmatch(r"[\w-]+", line) for line in requirements)


def test_pip_installs_from_git_and_the_kernels_need_no_comfyui(repository, tmp_path):
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", *install, f"git+{repository.as_uri()}"], check=True)
    use = "import torch, comfy_thyme.kernels as k; print(k.quantize_weight(torch.ones(8, 256))[0].dtype, k.__file__)"
    environment = os.environ | {"PYTHONUTF8": "1"}
    output = subprocess.check_output([sys.executable, "-c", use], cwd=tmp_path, env=environment, encoding="utf-8")
    assert output.startswith(f"torch.int8 {tmp_path.resolve()}")


def test_the_registrys_parser_reads_the_project(host):
    from comfy_config.config_parser import extract_node_configuration

    config = extract_node_configuration(ROOT)
    assert (config.project.name, config.tool_comfy.display_name) == ("comfy-thyme", "Thyme")
    assert config.project.supported_comfyui_version == ">=0.30.0"

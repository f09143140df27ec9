"""Each way to install: a wheel, pip from git, a clone, and the registry's archive."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

from comfy_thyme.kernels.versions import versions
from harness import ROOT
from harness.checkout import copy_checkout

WAYS = ("wheel", "from_git", "clone", "archive")
SHIPPED = ("csrc", "doctor", "kernels", "nodes", "patches", "web", "workflows")
NODES = sorted(path.stem for path in (ROOT / "web" / "docs").glob("*.md"))
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")

# `comfy node validate` and `comfy node pack`, in a process that can reach no network.
COMFY_CLI = """
import sys

def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit("comfy-cli tried to reach the network")

sys.addaudithook(refuse)
from comfy_cli.command.custom_nodes import command
command.validate()
command.pack()
"""


def python(*arguments, cwd, **environment):
    environment = os.environ | {"PYTHONUTF8": "1"} | environment
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, env=environment, encoding="utf-8")


def files_in(folder, *names):
    paths = (path for name in names for path in (folder / name, *(folder / name).rglob("*")))
    return {path.relative_to(folder) for path in paths if path.is_file() and "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository."""
    path = tmp_path_factory.mktemp("repository") / "any name"
    copy_checkout(path)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        subprocess.run(["git", *author, *command], cwd=path, check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    built, site = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("wheel")
    python("-m", "pip", "wheel", *OFFLINE, repository, cwd=built)
    python("-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, *built.glob("*.whl"), cwd=built)
    return site / "comfy_thyme"


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    site = tmp_path_factory.mktemp("from git")
    python("-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, f"git+{repository.as_uri()}", cwd=site)
    return site / "comfy_thyme"


@pytest.fixture(scope="module")
def clone(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone") / "custom_nodes" / "Thymé 0.2 (copy)"
    subprocess.run(["git", "clone", "--quiet", repository.as_uri(), folder], check=True)
    return folder


@pytest.fixture(scope="module")
def comfy_cli(repository, tmp_path_factory):
    """What it printed. It leaves the archive in the repository."""
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path_factory.mktemp("home")))
    return python("-c", COMFY_CLI, cwd=repository, DO_NOT_TRACK="1", **home)


@pytest.fixture(scope="module")
def archive(repository, comfy_cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive") / "custom_nodes" / "comfy-thyme"
    with zipfile.ZipFile(repository / "node.zip") as packed:
        packed.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def samples(request, tmp_path_factory):
    """One ComfyUI takes the copies in turn, as it is slow to start."""
    folders, elsewhere = map(request.getfixturevalue, WAYS), tmp_path_factory.mktemp("elsewhere")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # the harness takes it off again
    output = python(ROOT / "tests" / "sample_installed.py", *folders, cwd=elsewhere, PYTHONPATH=path)
    return dict(zip(WAYS, json.loads(output.splitlines()[-1]), strict=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", WAYS)
def test_comfyui_finds_every_node_and_samples(samples, way):
    assert samples[way]["nodes"] == NODES
    assert 0 < samples[way]["difference"] < 0.02
    assert "1 fused" in samples[way]["report"]
    assert re.search(r"Fallbacks\s+none", samples[way]["report"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["wheel", "from_git"])
def test_pip_installs_the_whole_pack_and_its_doctor_runs(request, repository, way):
    installed = request.getfixturevalue(way)
    assert files_in(installed, ".") == files_in(repository, *SHIPPED, *repository.glob("*.py"))
    found = json.loads(python("-m", "comfy_thyme", "doctor", "--json", cwd=installed.parent))
    assert found["versions"]["thyme"] == versions()["thyme"]
    assert any(state["available"] for state in found["devices"][0]["backends"])


@pytest.mark.exhaustive
def test_the_installed_kernels_need_no_comfyui(from_git):
    use = "import torch, comfy_thyme.kernels as k; print(k.quantize_weight(torch.ones(8, 256))[0].dtype, k.__file__)"
    assert python("-c", use, cwd=from_git.parent).startswith(f"torch.int8 {from_git.resolve()}")


def test_comfy_clis_checks_pass_without_a_warning(comfy_cli):
    assert "All validation checks passed" in comfy_cli
    assert "warning" not in comfy_cli.lower()


def test_the_archive_holds_what_users_need_and_no_more(archive, repository):
    beside = "docs", "__init__.py", "__main__.py", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"
    assert files_in(archive, ".") == files_in(repository, *SHIPPED, *beside)


def test_the_requirements_pin_nothing_so_a_node_manager_moves_no_package():
    lines = (ROOT / "requirements.txt").read_text("utf-8").splitlines()
    requirements = [line for line in lines if not line.startswith("#")]
    assert "torch" in requirements
    assert all(re.fullmatch(r"[\w-]+", line) for line in requirements)


def test_comfyuis_parser_reads_the_project(host):
    from comfy_config.config_parser import extract_node_configuration

    config = extract_node_configuration(ROOT)
    assert (config.project.name, config.tool_comfy.display_name) == ("comfy-thyme", "Thyme")
    assert config.project.supported_comfyui_version == ">=0.30.0"
    assert re.fullmatch(r"\d+\.\d+\.\d+", config.project.version)  # the only form that the registry takes

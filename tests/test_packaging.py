import shutil
import subprocess
import sys
import zipfile

from harness import ROOT

SHIPPED = ("csrc", "doctor", "kernels", "nodes", "patches", "web", "workflows")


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

import json
import sys

from comfy_thyme.benchmarks import bench_models


def test_the_benchmark_compares_ours_with_the_wrappers_own(wrapper, fused, tmp_path, monkeypatch):
    out = tmp_path / "out.json"
    arguments = ["wan14b-480p-wrapper", "--stacks", "stock", "thyme", "--tiny", "--out", str(out)]
    monkeypatch.setattr(sys, "argv", ["bench_models", *arguments])
    assert bench_models.main() == 0
    assert json.loads(out.read_text("utf-8"))["rows"][-1]["right"]
    assert fused

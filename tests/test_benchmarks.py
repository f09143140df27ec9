"""The benchmarks run and check their results, on tiny cases. Nothing here depends on how long anything takes."""

import importlib
import json
import re
import sys

import pytest

from comfy_thyme.benchmarks import chart, chart_clip, chart_sparse
from comfy_thyme.benchmarks.contest import contest
from comfy_thyme.benchmarks.report import Report, option_parser

MODEL_CASES = [
    "wan14b-480p-branches",
    "wan14b-480p-loras",
    "wan14b-480p-fp8",
    "wan14b-480p-saved",
    "wan14b-convert",
    "causal",
    "ltx2-guides",
    "wan5b-guard",
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "out.json"


@pytest.fixture
def run(out, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--tiny", "--out", str(out)])
        status = importlib.import_module(f"comfy_thyme.benchmarks.bench_{name}").main()
        rows = json.loads(out.read_text("utf-8"))["rows"]
        assert status == 0, rows
        return {(row["case"], row["name"]): row for row in rows}

    return run


def report_to(out, *arguments):
    return Report(option_parser("test", "").parse_args([*arguments, "--out", str(out)]))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("quantize", "gelu-2640x14336-bf16"),
        ("linear", "layer-2640x14336x3072-fp16"),
        ("linear", "gemm-2640x14336x3072-bf16"),
        ("attention", "loud-38k-bf16"),
        ("attention", "prepared-fp16"),
        ("attention", "a-sink-with-90-bf16"),
        ("requantize", "q4_k-5120x5120"),
        ("sparse", "h3"),
        ("convolution", "96x96x480x832"),
        ("norm_rope", "h3-kv-bf16"),
        ("norm_rope", "wan-q-fp16"),
    ],
)
def test_a_kernel_benchmark_checks_and_measures_our_row(run, name, case):
    row = run(name, case)[case, "thyme"]
    assert row["right"]
    assert row["peak_mib"] > 0


def test_skipping_all_other_rows_leaves_the_case_running(run):
    rows = run("quantize", "gelu-2640x14336-bf16", "--skip", "[!t]*")
    assert [name for _, name in rows] == ["thyme"]


def test_the_sweep_finds_no_case_over_its_bound(run):
    assert [row["wrong"] for row in run("sweep").values()] == [0] * 5


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("case", ["h3", *(pytest.param(case, marks=pytest.mark.exhaustive) for case in MODEL_CASES)])
def test_a_model_benchmark_compares_ours_with_stock(run, case):
    assert run("models", case, "--stacks", "stock", "thyme")[case, "thyme"]["right"]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("host")
def test_an_adapter_is_timed_against_none(run):
    row = run("models", "h3-turbo", "--stacks", "stock", "--skip", "*mma", "--steps", "2")["h3-turbo", "thyme"]
    assert row["right"]
    assert row["of_plain_time"] > 0


@pytest.mark.exhaustive
@pytest.mark.usefixtures("host")
def test_a_familys_profile_lists_the_kernels_of_a_forward(run):
    rows = run("models", "z-image", "--stacks", "stock", "--profile", "stock", "thyme", "--steps", "2")
    assert [name for _, name in rows] == ["stock", "stock-kernels"]
    assert any(kernel["kind"] == "gemm" for kernel in rows["z-image", "stock-kernels"]["details"])


@pytest.mark.exhaustive
@pytest.mark.usefixtures("host")
def test_the_sparse_case_runs_sparse_without_its_guard(run):
    assert run("models", "h3-sparse", "--skip", "*guarded")["h3-sparse", "thyme-sparse"]["from_dense"] > 0


@pytest.mark.usefixtures("host")
def test_the_long_videos_sampled_reference_is_the_hosts_block(run):
    assert run("models", "h3-long", "--stacks", "stock")["h3-long", "stock"]["update_error"] < 0.01


@pytest.mark.exhaustive
@pytest.mark.usefixtures("host")
def test_the_vae_benchmark_compares_ours_with_stock(run):
    rows = run("vae", "wan2.1-480p-encode", "--skip", "*compiled", "--repeats", "1")
    assert [name for (_, name), row in rows.items() if row.get("right")] == ["thyme", "thyme-short"]
    assert "strips" in rows["wan2.1-480p-encode", "thyme-short"]["details"]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("host")
def test_a_whole_clips_stages_add_up_and_are_drawn(run):
    row = run("clip", "h3-i2v", "--skip", "stock*", "thyme", "*fast")["h3-i2v", "thyme-sparse"]
    assert row["right"]
    widths = re.findall(r'<rect .* width="([\d.]+)"', "\n".join(chart_clip.elements([row])))
    assert len(widths) == 3
    assert sum(map(float, widths)) == pytest.approx(chart_clip.WIDTH, abs=0.2)


def test_a_failing_row_stops_no_other_and_is_not_tried_again_on_resuming(out):
    tries = []

    def broken():
        tries.append(1)
        raise RuntimeError("no kernel image")

    def case(report):
        return lambda: contest(report, {"peer": broken, "thyme": list}, lambda *_: {}, against=["peer"])

    report = report_to(out)
    assert report.run({"first": case(report)}) == 1
    resumed = report_to(out, "--resume")
    assert resumed.run({"first": case(resumed), "second": case(resumed)}) == 1
    rows = json.loads(out.read_text("utf-8"))["rows"]
    assert [(row["name"], "ms" in row) for row in rows] == [("peer", False), ("thyme", True)] * 2
    assert len(tries) == 2


def test_a_wrong_result_fails_the_run(out):
    report = report_to(out)
    assert report.run({"case": lambda: contest(report, {"thyme": list}, lambda *_: {"right": False}, against=[])}) == 1


def test_an_unknown_case_is_refused_with_the_known_ones(out):
    with pytest.raises(SystemExit, match="The cases are: known"):
        report_to(out, "unknown").run({"known": list})


def test_the_chart_places_a_stack_relative_to_stock():
    rows = [
        {"case": "h3", "name": "stock", "ms": 100, "peak_mib": 4000},
        {"case": "h3", "name": "thyme", "ms": 50, "peak_mib": 1000},
    ]
    x, y = chart.LEFT + chart.WIDTH / 4, chart.BOTTOM - chart.HEIGHT * 2 / 3 + 4
    assert chart.text(x, y, "●", colour=chart.STACKS["thyme"][1]) in chart.elements(rows)
    with pytest.raises(SystemExit, match="`stock` row"):
        list(chart.elements(rows[1:]))


def test_the_sparse_chart_joins_a_methods_time_to_its_error():
    rows = [{"case": "h3", "name": "sol-20", "ms": 20}, {"case": "error-clip", "name": "sol-20", "error": 0.15}]
    x, y = chart.LEFT + chart.WIDTH * 2 / 5, chart.BOTTOM - chart.HEIGHT / 2 + 4
    assert chart.text(x, y, "●", colour=chart_sparse.METHODS["sol"][1]) in chart_sparse.elements(rows)

"""What every benchmark shares: its common options, and rows that reach the screen and the JSON file one by one."""

import argparse
import fnmatch
import json
import os
import platform
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch

from harness import ROOT
from harness.measure import GPU

T = TypeVar("T")
Figures = dict[str, Any]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PACKAGES = {"comfy-kitchen", "comfy-aimdo", "sageattention", "triton"}


def option_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.bench_{name}",
        description=description,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", default=["*"], metavar="CASE", help="names or patterns; all by default")
    parser.add_argument("--list", action="store_true", help="list the cases and stop")
    parser.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="names or patterns of rows to leave out")
    parser.add_argument("--tiny", action="store_true", help="shrink every case, to try the benchmark itself")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / f"{name}.json", help="the JSON file to write")
    parser.add_argument("--resume", action="store_true", help="keep what --out has of finished cases and failed rows")
    return parser


class Report:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.case = ""
        self.environment = _environment()
        self.rows: list[Figures] = []
        self._finished: list[str] = []
        if options.resume:
            earlier = json.loads(options.out.read_text("utf-8"))
            self._finished = earlier["finished"]
            self.rows = [row for row in earlier["rows"] if row["case"] in self._finished or "failed" in row]

    def run(self, cases: Mapping[str, Callable[[], object]]) -> int:
        """Runs the chosen cases, and returns the exit status: 1 if a row failed or a result was wrong."""
        for pattern in self.options.cases:
            if not fnmatch.filter(cases, pattern):
                sys.exit(f"No case matches {pattern!r}. The cases are: {', '.join(cases)}")
        chosen = [name for name in cases if _matches(name, self.options.cases)]
        if self.options.list:
            print("\n".join(chosen))
            return 0
        print(", ".join(f"{name} {value}" for name, value in self.environment.items()), flush=True)
        for self.case in (name for name in chosen if name not in self._finished):
            print(f"\n{self.case}", flush=True)
            with torch.inference_mode():
                self.prepare("(setup)", cases[self.case])
            self._finished.append(self.case)
            self._save()
        return int(any("failed" in row or row.get("right") is False for row in self.rows))

    def attempt(self, name: str, step: Callable[[], T]) -> T | None:
        """The result of one step of a row. None if the row is skipped, has failed before, or fails now."""
        return None if _matches(name, self.options.skip) else self.prepare(name, step)

    def prepare(self, name: str, step: Callable[[], T]) -> T | None:
        """The same for a step that rows depend on, which no pattern of --skip may catch."""
        if "failed" in self.find(self.case, name):
            return None
        try:
            result = step()
            _synchronize()
        except Exception as error:
            self.add(name, failed=f"{type(error).__name__}: {error}"[:300], details=traceback.format_exc())
            self._restart_if_context_is_lost()
            return None
        return result

    def add(self, name: str, **figures: Any) -> None:
        """Records a row. A figure that is None is left out, and `details` goes only to the JSON file."""
        figures = {key: value for key, value in figures.items() if value is not None}
        self.rows.append({"case": self.case, "name": name, **figures})
        cells = (f"{key} {_cell(value):7}" for key, value in figures.items() if key != "details")
        print(f"  {name:20} {' '.join(cells)}".rstrip(), flush=True)
        self._save()

    def find(self, case: str, name: str) -> Figures:
        return next((row for row in reversed(self.rows) if (row["case"], row["name"]) == (case, name)), {})

    def _save(self) -> None:
        self.options.out.parent.mkdir(parents=True, exist_ok=True)
        results = {**self.environment, "tiny": self.options.tiny, "finished": self._finished, "rows": self.rows}
        self.options.out.write_text(json.dumps(results, indent=1), "utf-8")

    def _restart_if_context_is_lost(self) -> None:
        """After an illegal access every CUDA call fails, and only a new process can run the other rows."""
        try:
            _synchronize()
        except RuntimeError:
            print("The CUDA context is lost; resuming in a new process.", flush=True)
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume"])


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return " ".join(str(value).split())


def _environment() -> dict[str, str]:
    installed = {(package.name or "").replace("_", "-"): package for package in [*metadata.distributions()][::-1]}
    return {
        "card": torch.cuda.get_device_name() if GPU else "CPU",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: installed[name].version for name in sorted(PACKAGES & installed.keys())},
    }

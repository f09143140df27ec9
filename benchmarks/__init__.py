"""Benchmarks beside the installed peers. Run one from the checkout's root: `python -m benchmarks.bench_linear -h`."""

import harness  # noqa: F401  (makes comfy_thyme importable)

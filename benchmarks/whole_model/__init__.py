"""The parts of `bench_models`: one module for each kind of case."""

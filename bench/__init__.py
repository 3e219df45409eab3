"""The benchmarks. `pytest bench` runs them, and docs/benchmarks.md describes the method."""

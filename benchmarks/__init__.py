"""Measurements of the gate itself. See docs/benchmarks.md."""

"""Benchmarks and tuning. Run them from the repository's root; docs/benchmarks.md has the method."""

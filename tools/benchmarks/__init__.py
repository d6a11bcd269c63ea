"""Benchmarks beside the peers. Run them with tools/bench."""

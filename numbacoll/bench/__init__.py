"""Benchmarks that check the results that they time."""

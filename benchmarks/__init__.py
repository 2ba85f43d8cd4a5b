"""Benchmarks. None runs in the tests."""

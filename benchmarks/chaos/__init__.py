"""A fleet under faults, judged by what the sites saw: ``python -m benchmarks.chaos``."""

"""Schedulers that keep one queue per key, and hand out only the requests that can go."""

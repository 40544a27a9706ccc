"""Crawls models of sites on virtual time, at the shipped defaults.

`engine` runs the real Scrapy. Sweeps of many hours use the loops in `policy_loop` and `capacity`,
which run the policy alone and are much faster. A test compares `policy_loop` with the engine.
"""

"""Crawls models of sites with the real policy, on a virtual clock."""

"""Timing rules, checked on a virtual clock."""

"""Tests that need Redis or a shared store, and often several workers."""

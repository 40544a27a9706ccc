"""Tests of plain functions, with no clock and no network."""

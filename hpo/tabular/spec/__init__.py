"""Sweep files for tables: their keys, their checks, and each model's search space."""

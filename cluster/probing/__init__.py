"""Sweeps and checks."""

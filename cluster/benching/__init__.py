"""Timing a user's own function on every device that suits it."""

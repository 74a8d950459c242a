"""Connecting to Ray, and its actors and reservations."""

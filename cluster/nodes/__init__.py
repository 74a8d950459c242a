"""Describing nodes, and the head's registry."""

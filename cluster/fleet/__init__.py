"""The caller's side of a Fleet."""

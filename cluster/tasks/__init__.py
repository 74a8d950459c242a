"""Task declarations, and what passes between a Fleet and its lanes."""

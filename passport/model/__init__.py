"""Records and names that every other layer shares."""

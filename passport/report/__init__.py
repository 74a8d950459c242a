"""Pictures and metrics of a store."""

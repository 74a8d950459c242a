"""Takes passports in and keeps them. Knows nothing of Ray."""

from passport.registry.registry import Registry

__all__ = ["Registry"]

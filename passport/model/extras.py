"""Optional libraries."""

from importlib import import_module, metadata

from packaging.version import Version

from passport.model.errors import MissingLibraryError


def require(module: str, least: str, extra: str) -> None:
    """Name a library that is missing or too old, and the extra of this package that installs it."""
    library, advice = module.partition(".")[0], f"pip install 'hardware-passport[{extra}]'"
    try:
        if Version(found := metadata.version(library)).release < Version(least).release:
            raise MissingLibraryError(f"this needs {library} {least} or later, not {found}: {advice}")
        import_module(module)
    except MissingLibraryError:
        raise
    except ImportError as error:
        raise MissingLibraryError(f"this needs {module} {least} or later: {advice}") from error

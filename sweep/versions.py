"""The versions of installed packages."""

import importlib.metadata


def version_of(package: str) -> str | None:
    """Gives None for one that is not installed, as advsweep itself is not in a bare checkout."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None

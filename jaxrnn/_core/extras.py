"""Imports of the packages that jaxrnn does not depend on."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(feature: str, package: str) -> Iterator[None]:
    """Says what to install if an import of `package` in the block finds nothing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{feature} needs {package}, which is not installed: pip install {package}",
            name=package,
        ) from None

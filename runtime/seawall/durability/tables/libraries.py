"""The libraries that only some tables need, imported when one does."""

import sys
from importlib import import_module
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ...extras import install_advice


def need(module: str, purpose: str) -> Any:
    library = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        fix = install_advice("tables") if library == "pyarrow" else "install it"
        raise ValidationError(f"{purpose} needs {library}; {fix}") from error


def is_a(value: object, library: str, *classes: str) -> bool:
    """Imports nothing: whoever has such a value has imported its library."""
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)

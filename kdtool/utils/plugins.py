"""Import user code that is named as `module:attribute`."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from kdtool.utils.errors import InputError, suggest_name


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", name) is not None


def import_attribute(name: str) -> Any:
    module_name, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # the import executes user code
        raise InputError(
            f"Cannot import '{name}': {error}. Run from its directory, or install it."
        ) from error
    if not callable(getattr(module, attribute, None)):
        suggestion = suggest_name(attribute, dir(module))
        raise InputError(f"Module '{module_name}' has no function or class '{attribute}'.{suggestion}")
    return getattr(module, attribute)

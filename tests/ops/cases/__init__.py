"""One record per op, gathered from the `CASES` of each family's module."""

import importlib
import pkgutil

ALL = {
    case.op.name: case
    for module in pkgutil.iter_modules(__path__)
    for case in getattr(importlib.import_module(f"{__name__}.{module.name}"), "CASES", ())
}

"""Loops of small ops: solvers, samplers, filters, rollouts and stencils.

Each function returns a program and its arguments. None of them knows of jprim.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Simulation: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]

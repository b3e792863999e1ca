"""Structured output after a cut, where the engine's own grammar would start again. No I/O.

The engine goes on freely, and a `Checker` sees each piece of text before the client does. Where the model
strays, the next request carries a small regex that takes it one step further.
"""

from proxy.apis.grammar.checker import Checker, Step
from proxy.apis.grammar.constraint import Constraint, ConstraintKind

__all__ = ["Checker", "Constraint", "ConstraintKind", "Step"]

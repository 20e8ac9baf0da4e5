"""Turns an operator's declaration into all that torch needs. See docs/adding-an-operator.md."""

from torchops._harness import allocation  # noqa: F401 (importing it later would take memory)
from torchops._harness.differentiable import Differentiable
from torchops._harness.functions import PublicFunction
from torchops._harness.operator import Operator

__all__ = ["Differentiable", "Operator", "PublicFunction"]

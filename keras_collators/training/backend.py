"""What code that runs on any Keras backend has in common."""

from typing import Any, TypeAlias

# A tensor of whichever backend Keras runs on, a symbolic one, or a NumPy array.
Tensor: TypeAlias = Any

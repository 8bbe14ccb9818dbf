"""The array type at every boundary. Docstrings give the shapes and dtypes."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

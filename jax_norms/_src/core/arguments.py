"""Checks and converts the arguments of public functions."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_norms._src.core.kernel import Implementation

ArrayLike = jax.typing.ArrayLike | Sequence[Any]
Choice = TypeVar("Choice")

MAX_REDUCED = 2**31 - 1
FLOATING = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
_FLOATING_NAMES = "float32, bfloat16, float16 or float64"


def compute_dtype(*dtypes: jax.typing.DTypeLike) -> np.dtype:
    """The dtype of arithmetic on data of these dtypes."""
    return np.dtype(np.float64 if any(np.dtype(d) == np.float64 for d in dtypes) else np.float32)


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether `shape` has the rank of `full`, and on each axis its size or 1."""
    return len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full, strict=True))


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Errors name the function, the argument, what it needs and what it got."""

    function: str

    def wrong_value(self, name: str, need: str, got: object) -> ValueError:
        return ValueError(f"{self.function}: {name} must {need}, got {got}")

    def wrong_type(self, name: str, need: str, got: object) -> TypeError:
        return TypeError(f"{self.function}: {name} must {need}, got {got}")

    def exact_array(self, name: str, value: ArrayLike) -> jax.Array | np.ndarray:
        """An array of real numbers. Host data stays in NumPy, where 64-bit values are whole."""
        array: Any
        try:
            leaves = jax.tree.leaves(value)
            on_device = any(isinstance(leaf, jax.Array) for leaf in leaves)
            array = jnp.asarray(value) if on_device else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise self.wrong_type(name, "be an array", f"{type(value).__name__}: {error}") from None
        if not any(jnp.issubdtype(array.dtype, k) for k in (jnp.floating, jnp.integer, jnp.bool_)):
            got = f"{type(value).__name__} of dtype {array.dtype}"
            raise self.wrong_type(name, "be an array of real numbers", got)
        return array

    def real(self, name: str, value: ArrayLike) -> jax.Array:
        return jnp.asarray(self.exact_array(name, value))

    def floating(self, name: str, value: ArrayLike) -> jax.Array:
        array = self.exact_array(name, value)
        if array.dtype not in FLOATING:
            raise self.wrong_type(name, f"have dtype {_FLOATING_NAMES}", array.dtype)
        return jnp.asarray(array)

    def shaped(self, name: str, array: Any, shape: Sequence[int], meaning: str) -> None:
        if array.shape != tuple(shape):
            raise self.wrong_value(name, f"have shape {tuple(shape)} ({meaning})", array.shape)

    def broadcasting(self, name: str, array: Any, shape: Sequence[int], meaning: str) -> None:
        if not broadcasts(array.shape, shape):
            need = f"have shape {tuple(shape)} ({meaning}), or have that rank and broadcast to it"
            raise self.wrong_value(name, need, array.shape)

    def dtype(self, value: jax.typing.DTypeLike | None, default: np.dtype) -> np.dtype:
        if value is None:
            return default
        try:
            dtype = np.dtype(value)
        except TypeError:
            raise self.wrong_type("dtype", f"be {_FLOATING_NAMES}", repr(value)) from None
        if dtype not in FLOATING:
            raise self.wrong_type("dtype", f"be {_FLOATING_NAMES}", dtype)
        return jax.dtypes.canonicalize_dtype(dtype)

    def static(self, name: str, value: object) -> None:
        if isinstance(value, jax.core.Tracer):
            raise self.wrong_type(
                name, "be static (a Python value, or in jit's static_argnames)", "a traced value"
            )

    def integer(self, name: str, value: Any) -> int:
        self.static(name, value)
        try:
            if not isinstance(value, bool):
                return operator.index(value)
        except TypeError:
            pass
        raise self.wrong_type(name, "be an integer", repr(value))

    def number(
        self, name: str, value: Any, low: float = -math.inf, high: float = math.inf
    ) -> float:
        """A finite static number from `low` to `high`, both included."""
        self.static(name, value)
        if isinstance(value, bool | str) or np.ndim(value) or not hasattr(value, "__float__"):
            raise self.wrong_type(name, "be a number", repr(value))
        number = float(value)
        if not math.isfinite(number):
            raise self.wrong_value(name, "be finite", number)
        if not low <= number <= high:
            need = f"be at least {low}" if high == math.inf else f"be from {low} to {high}"
            raise self.wrong_value(name, need, number)
        return number

    def positive(self, name: str, value: Any) -> float:
        number = self.number(name, value)
        if number <= 0:
            raise self.wrong_value(name, "be positive", number)
        return number

    def choice(self, name: str, value: Choice, choices: Sequence[str | None]) -> Choice:
        self.static(name, value)
        if not isinstance(value, str | None) or value not in choices:
            raise self.wrong_value(name, f"be one of {', '.join(map(repr, choices))}", repr(value))
        return value

    def flag(self, name: str, value: Any) -> bool:
        self.static(name, value)
        if not isinstance(value, bool | np.bool_):
            raise self.wrong_type(name, "be True or False", repr(value))
        return bool(value)

    def implementation(self, value: Implementation) -> Implementation:
        return self.choice("implementation", value, (None, "cuda", "xla"))

    def axis(self, name: str, value: Any, shape: Sequence[int]) -> int:
        axis = self.integer(name, value)
        if not -len(shape) <= axis < len(shape):
            raise self.wrong_value(name, f"be in range for an array of shape {shape}", axis)
        return axis % len(shape)

    def reduced_axes(self, value: Any, shape: Sequence[int]) -> tuple[int, ...]:
        """The argument `axis`, an integer or several, in ascending order."""
        values = value if isinstance(value, tuple | list) else (value,)
        axes = tuple(sorted(self.axis("axis", one, shape) for one in values))
        if not axes or len(set(axes)) < len(axes):
            raise self.wrong_value("axis", "name at least one axis, and none twice", value)
        self.reducible(f"axis {value}", math.prod(shape[axis] for axis in axes), shape)
        return axes

    def reducible(self, name: str, size: int, shape: Sequence[int]) -> None:
        if isinstance(size, int) and not 1 <= size <= MAX_REDUCED:
            need = "be non-empty and span at most 2**31 - 1 elements"
            raise self.wrong_value(name, need, f"{size} in shape {shape}")

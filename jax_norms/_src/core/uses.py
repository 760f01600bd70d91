"""Labels each use of an op in a traced program, for `explain` and for profilers.

The label is a named scope, which every transformation keeps and which changes no computation. It
stands outside the op's own `jit`, whose trace is shared by all uses with the same types.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_norms._src.core.arguments import Arguments
from jax_norms._src.core.kernel import Implementation

_Results = TypeVar("_Results")

_SCOPE = re.compile(r"jax_norms\.(\w+)<(\w+)\[(.*?)\]( xla)?>")


@dataclasses.dataclass(frozen=True)
class Label:
    """The public function, its main argument, and whether it was told to use plain JAX."""

    op: str
    shape: tuple[Any, ...]
    dtype: np.dtype
    plain: bool

    @classmethod
    def within(cls, scopes: str) -> "Label | None":
        """The label among these named scopes, if any. A symbolic size comes back as text."""
        if (match := _SCOPE.search(scopes)) is None:
            return None
        op, dtype, sizes, plain = match.groups()
        # A symbolic size may hold commas, but with a space after each.
        shape = [int(n) if n.isdigit() else n for n in re.split(",(?! )", sizes) if n]
        return cls(op, tuple(shape), jnp.dtype(dtype), bool(plain))


@functools.lru_cache(maxsize=1024)  # Eager calls come through here too.
def _scope(op: str, shape: tuple[Any, ...], dtype: np.dtype, plain: bool) -> str:
    return f"jax_norms.{op}<{dtype}[{','.join(map(str, shape))}]{' xla' if plain else ''}>"


def use(
    check: Arguments,
    implementation: Implementation,
    jitted: Callable[..., _Results],
    main: jax.Array,
    *others: Any,
) -> _Results:
    """`jitted(main, *others, implementation)`, labelled as a use of the function being checked."""
    implementation = check.implementation(implementation)
    with jax.named_scope(_scope(check.function, main.shape, main.dtype, implementation == "xla")):
        return jitted(main, *others, implementation)

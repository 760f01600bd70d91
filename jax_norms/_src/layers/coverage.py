"""Decides whether a call of a layer goes to this package's functions or to the original's code."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

from jax_norms._src.core import extension
from jax_norms._src.core.arguments import FLOATING, Arguments
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.core.lowering import warn_once

Plan = TypeVar("Plan")


class Uncovered(Exception):
    """The original accepts something that no kernel does. The message names it."""


def require_floating(name: str, dtype: Any) -> None:
    if dtype is not None and np.dtype(dtype) not in FLOATING:
        raise Uncovered(f"{name} {np.dtype(dtype)}")


def plan_call(
    layer: object,
    implementation: Implementation,
    x: Any,
    epsilon: Any,
    planner: Callable[[], Plan | None],
) -> Plan | None:
    """What `planner` returns, or None if the original's code has to run.

    A planner raises `Uncovered`, or returns None for a call that the original rejects, so that
    the user gets the original's error. It must have no side effects.
    """
    name = type(layer).__name__
    Arguments(name).implementation(implementation)
    try:
        if not isinstance(x, jax.Array | np.ndarray):
            raise Uncovered(f"an input of type {type(x).__name__}")
        if 0 in x.shape:  # There is no kernel to lose, and statistics stay the original's NaN.
            return None
        require_floating("an input of dtype", x.dtype)
        if not isinstance(epsilon, numbers.Real):
            raise Uncovered(f"an epsilon of type {type(epsilon).__name__}")
        if not 0 < float(epsilon) < math.inf:
            raise Uncovered(f"an epsilon of {epsilon}")
        return planner()
    except Uncovered as uncovered:
        problem = f"no jax_norms kernel covers {uncovered}"
    if implementation == "cuda":
        raise RuntimeError(f'{name}: {problem}, and implementation="cuda" never falls back')
    if implementation is None and extension.cuda_devices():
        cost = f'{name} is running the original code (implementation="xla" silences this)'
        warn_once(cost, problem)
    return None


def warn_of_no_norms(function: str, originals: Iterable[type]) -> None:
    names = ", ".join(original.__name__ for original in originals)
    warnings.warn(
        f"{function} found no norm to replace, and so changes nothing. It knows the framework's "
        f"{names}, and their subclasses. In a norm class of your own, call a function such as "
        "jax_norms.rms_norm.",
        RuntimeWarning,
        stacklevel=3,
    )

"""Finds the user's line in the stacks that JAX records with each equation."""

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_norms._src.core import private_jax

_LIBRARIES = ("jax_norms", "jax", "flax", "equinox", "optax")


def source_of(nested: Sequence[JaxprEqn]) -> str:
    """`file:line` of the last of these equations, each of which lies inside the one before.

    An equation's stack ends where its trace began. If none of it is the user's, as in
    `jit(rms_norm)`, the line is that of the enclosing equation, or at last that of our caller.
    """
    infos = [*(equation.source_info for equation in reversed(nested)), source_info_util.current()]
    frames = (frame for info in infos for frame in private_jax.frames(info))
    return next((f"{file}:{line}" for file, line in frames if _is_users(file)), "unknown")


def users_traceback(nested: Sequence[JaxprEqn]) -> Any:
    """That of the last of these equations whose stack has a line of the user's, or None."""
    for equation in reversed(nested):
        if any(_is_users(file) for file, _ in private_jax.frames(equation.source_info)):
            return equation.source_info.traceback
    return None


@functools.cache
def _is_users(file: str) -> bool:
    libraries = [
        path for name in _LIBRARIES for path in getattr(sys.modules.get(name), "__path__", ())
    ]
    # Installed packages, which may hold the user's model, can lie inside the standard library.
    standard = _lies_in(file, sysconfig.get_path("stdlib")) and "-packages" not in file
    return not standard and not any(_lies_in(file, library) for library in libraries)


def _lies_in(file: str, folder: str) -> bool:
    return file.startswith(folder + os.sep)

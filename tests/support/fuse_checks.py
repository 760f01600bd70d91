"""Compares a function under `fuse` with the function itself."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from checks import assert_close, normal, wide
from jax.extend.core import jaxprs_in_params

import jax_norms
from jax_norms._src.core.uses import Label
from jax_norms._src.explain.launches import program


def equations_of(jaxpr):
    """All but those inside this package's calls, each with the label of the call that it is."""
    for equation in jaxpr.eqns:
        label = Label.within(str(equation.source_info.name_stack))
        inner = list(jaxprs_in_params(equation.params))
        if label is None or inner:
            yield equation, label
        for one in () if label else inner:
            yield from equations_of(one)


def replaced_by(function, *arguments):
    """The functions of this package that a program calls, and the primitives that are left."""
    equations = list(equations_of(program(function, *arguments)))
    ops = [label.op for _, label in equations if label]
    return ops, {equation.primitive.name for equation, label in equations if not label}


def reasons_left(function, *arguments):
    calls = jax_norms.explain(function)(*arguments).calls
    return [call.reason for call in calls if call.reason.startswith("fuse left")]


def _is_floating(array):
    return isinstance(array, np.ndarray | jax.Array) and jnp.issubdtype(array.dtype, jnp.floating)


def values_and_gradients(function, *arguments):
    """Of every floating argument, for cotangents that are the same for any function."""
    leaves, tree = jax.tree.flatten(arguments)

    def run(moving, fixed):
        def floating_results(moving):
            results = function(*tree.unflatten((moving | fixed)[i] for i in range(len(leaves))))
            return list(filter(_is_floating, jax.tree.leaves(results))), results

        floating, pull_back, results = jax.vjp(floating_results, moving, has_aux=True)
        cotangents = [
            jnp.ones_like(y) * (1 + normal(y.shape, y.dtype, 9) * bool(y.ndim)) for y in floating
        ]
        return results, pull_back(cotangents)

    moving = {i: leaf for i, leaf in enumerate(leaves) if _is_floating(leaf)}
    with jax.default_matmul_precision("highest"):
        return jax.jit(run)(moving, {i: x for i, x in enumerate(leaves) if i not in moving})


def assert_alike(got, expected):
    """Both sides round, each in its own places: a few times in 16 bits, if any array has them."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    got, expected = jax.tree.leaves(got), jax.tree.leaves(expected)
    assert list(map(jax.typeof, got)) == list(map(jax.typeof, expected))
    narrow = any(_is_floating(x) and x.dtype.itemsize == 2 for x in expected)
    for one, other in zip(got, expected, strict=True):
        if not _is_floating(other):
            np.testing.assert_array_equal(one, other)
            continue
        largest = np.abs(np.nan_to_num(wide(other))).max(initial=0)
        assert_close(
            one,
            wide(other),
            magnitude=(largest + 0.01) * (2**13 if narrow else one.dtype.itemsize**2),
        )


def check_fused(function, arguments, implementation, ops, gone=("rsqrt", "sqrt", "exp")):
    """Just these `ops` are called, none of the primitives `gone` is left, and nothing changes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if ops else "ignore", "fuse ")
        fused = jax_norms.fuse(function, implementation=implementation)
        called, left = replaced_by(fused, *arguments)
        assert ops is None or sorted(called) == sorted(ops)
        assert not ops or left.isdisjoint(gone)
        assert_alike(
            values_and_gradients(fused, *arguments), values_and_gradients(function, *arguments)
        )
    return called

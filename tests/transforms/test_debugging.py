"""JAX's debugging aids raise the alarms that they would for plain `jax.numpy`, and no others."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, cases_named, distinct_cases, one_case_per_kernel, plain_value_and_grad
from checks import assert_each_close, assert_trees_close
from jax.experimental import checkify

import jax_norms

pytestmark = pytest.mark.usefixtures("quick_compiles")

TERMS = {"magnitude": 100}


@one_case_per_kernel
def test_debug_nans_and_infs_are_quiet_on_finite_data(case, implementation):
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        got = case.value_and_grad(implementation)(*case.arguments())
    assert_trees_close(got, plain_value_and_grad(case), **TERMS)


def test_debug_nans_finds_a_bad_label(implementation):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax_norms.cross_entropy(jnp.zeros((2, 3)), [0, 3], implementation=implementation)


@pytest.fixture
def small_heap():
    """The leak checker collects garbage after each trace. This hides what earlier tests left."""
    gc.freeze()
    yield
    gc.unfreeze()


@one_case_per_kernel
def test_no_tracer_leaks(case, small_heap):
    with jax.checking_leaks():
        value, _ = jax.eval_shape(case.value_and_grad(None), *case.arguments(rows=5, width=14))
    assert value.shape == ()


@distinct_cases
def test_nothing_is_transferred_under_jit(case, implementation):
    arguments = jax.device_put(case.arguments())
    with jax.transfer_guard("disallow"):
        got = jax.jit(case.value_and_grad(implementation))(*arguments)
    assert_trees_close(got, plain_value_and_grad(case), **TERMS)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (jax.jit, {"ignore_index": 1}),
        (jax.jit, {"denominator": 4}),
        (lambda f: f, {"ignore_index": 1}),
    ],
    ids=["ignore_index", "denominator", "eager"],
)
def test_options_are_not_transferred(wrap, options, dtype, implementation):
    loss = functools.partial(jax_norms.cross_entropy, implementation=implementation, **options)
    with jax.enable_x64(dtype == "int64"):
        logits, labels = jnp.zeros((4, 3), "float32"), jnp.array([0, 1, 2, 1], dtype)
        with jax.transfer_guard("disallow"):
            got = wrap(loss)(logits, labels)
    assert_trees_close(got, np.float32(np.log(3)))


@pytest.mark.parametrize("shape", [(4, 3, 1), (4, 1000, 1), (4, 3, 16)], ids=str)
def test_checkify_is_quiet_on_ignored_labels(shape, implementation):
    labels = np.resize([0, -100, 2], (shape[0], shape[2]))

    def total(logits):
        options = {"ignore_index": -100, "reduction": "none", "implementation": implementation}
        return jax_norms.cross_entropy(logits, labels, axis=1, **options).sum()

    checked = checkify.checkify(jax.grad(total), checkify.float_checks)
    assert jax.jit(checked)(jnp.zeros(shape))[0].get() is None


@one_case_per_kernel
def test_checkify_is_quiet_on_finite_data(case, implementation):
    checked = checkify.checkify(case.value_and_grad(implementation), checkify.all_checks)
    error, (_, gradients) = jax.jit(checked)(*case.arguments())
    assert error.get() is None
    assert_each_close(gradients, plain_value_and_grad(case)[1])


@cases_named(
    *(name for name in CASES if "norm" in name and "inference" not in name), "cross_entropy"
)
def test_checkify_finds_nan_made_from_infinities(case, implementation):
    x, *rest = case.arguments()
    x = np.full_like(x, np.nan if case is CASES["cross_entropy"] else np.inf)
    checked = checkify.checkify(case.function(implementation), checkify.float_checks)
    assert "nan generated" in jax.jit(checked)(x, *rest)[0].get()

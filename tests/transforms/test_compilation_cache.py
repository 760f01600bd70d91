"""JAX's persistent cache finds our programs again, and never confuses two of them."""

import jax
import pytest
from checks import assert_close, normal, wide
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import PartitionSpec as P
from meshes import either_mode, make_mesh, run_on

import jax_norms


@pytest.fixture
def entries(tmp_path, configure):
    """Turns the cache on, and counts the programs named `norm` that it holds."""
    configure(
        jax_compilation_cache_dir=str(tmp_path),
        jax_persistent_cache_min_compile_time_secs=0,
        jax_persistent_cache_min_entry_size_bytes=-1,
        jax_remove_custom_partitioning_ptr_from_cache_key=True,
    )
    compilation_cache.reset_cache()
    yield lambda: len(list(tmp_path.glob("jit_norm-*-cache")))
    compilation_cache.reset_cache()


def check_each_epsilon_has_its_own_entry(run, entries, implementation=None):
    x = normal((8, 16))
    for epsilon, count in (0.5, 1), (2.0, 2), (0.5, 2):
        # A new function each time, so that JAX's caches in memory miss.
        def norm(x, epsilon=epsilon):
            return jax_norms.rms_norm(x, epsilon=epsilon, implementation=implementation)

        assert_close(run(norm, x), x / ((wide(x) ** 2).mean(1, keepdims=True) + epsilon) ** 0.5)
        assert entries() == count


def test_on_one_device(entries, through_primitives):
    check_each_epsilon_has_its_own_entry(lambda f, x: jax.jit(f)(x), entries, through_primitives)


@either_mode
def test_on_a_mesh(mode, entries, launches):
    def run(function, x):
        return run_on(make_mesh(mode), function, [x], [P("data")])[0]

    check_each_epsilon_has_its_own_entry(run, entries)
    assert {shape for _, shape in launches} == {(2, 16)}

"""Marks for the tests that run a table of cases."""

import pytest


def kernels_only(*values):
    """A case that reaches another kernel on a GPU, but the same reference as its neighbours."""
    return pytest.param(*values, marks=pytest.mark.kernels_only)


def each_of(fixture, names, only_on_cuda=()):
    """Gives `fixture` each name. One process runs a name's tests, which share compilations."""

    def marks(name):
        return [pytest.mark.xdist_group(name), *[pytest.mark.kernels_only] * (name in only_on_cuda)]

    grouped = [pytest.param(name, marks=marks(name)) for name in names]
    return pytest.mark.parametrize(fixture, grouped, indirect=True)


# For tests of what goes where. Those of arithmetic are compiled as a user's program is.
quickly = pytest.mark.usefixtures("quick_compiles")

# For shapes that are hard only to launch. Off CUDA, the primitives run the code of "xla".
without_plain_jax = pytest.mark.parametrize(
    "implementation",
    [pytest.param(None, id="primitive"), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)

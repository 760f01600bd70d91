"""Marks for the tests that run a table of ops on hard inputs."""

import pytest


def each_of(fixture, names):
    """Gives `fixture` each name. One process runs a name's tests, which share compilations."""
    grouped = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    return pytest.mark.parametrize(fixture, grouped, indirect=True)


# For shapes that are hard only to launch. Off CUDA, the primitives run the code of "xla".
without_plain_jax = pytest.mark.parametrize(
    "implementation",
    [pytest.param(None, id="primitive"), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)

"""What earlier releases promised, as release.py recorded it, still holds."""

import functools
import json
import re
import tomllib
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, normal, wide
from devices import on_cpu
from release import PROGRAMS, RELEASED, public_signatures

VERSIONS = sorted(folder.name for folder in RELEASED.iterdir())
BLOBS = {
    (version, path.name): path.read_bytes()
    for version in VERSIONS
    for path in zipfile.Path(RELEASED / version / "programs.zip").iterdir()
}
every_program = pytest.mark.parametrize(("version", "name"), BLOBS)

# The target, the shape and dtype of its first operand, and its results.
CUSTOM_CALL = re.compile(r"custom_call @(jax_norms_\w+).* : \(tensor<([\dx]+)x(\w+)>.* -> (.*)")


def broken_promises(old, new):
    """The ways in which a call that suits the parameters `old` could fail with `new`."""
    positional = [parameter for parameter in old if not parameter.startswith("*")]
    if new[: len(positional)] != positional:
        yield f"{positional} must come first"
    keywords = {parameter.removeprefix("*, ") for parameter in new}
    yield from (f"{p} is gone" for p in old if p.removeprefix("*, ") not in keywords)
    yield from (f"{p} needs a default" for p in new if p not in old and "=" not in p)


@pytest.mark.parametrize("version", VERSIONS)
def test_signatures(version):
    released = json.loads((RELEASED / version / "signatures.json").read_text())
    current = public_signatures()
    assert set(released) <= set(current)
    broken = {name: list(broken_promises(old, current[name])) for name, old in released.items()}
    assert {name: promises for name, promises in broken.items() if promises} == {}


@pytest.mark.parametrize(
    ("new", "keeps"),
    [
        (["x", "scale=None", "bias=None", "*, gate=None", "*, axis=-1"], True),
        (["x", "bias=None", "scale=None", "*, axis=-1"], False),
        (["x", "*, scale=None", "*, axis=-1"], False),
        (["x", "scale=None", "*, axis=0"], False),
        (["x", "scale=None", "*, gate", "*, axis=-1"], False),
    ],
)
def test_what_counts_as_a_broken_signature(new, keeps):
    assert any(broken_promises(["x", "scale=None", "*, axis=-1"], new)) != keeps


def test_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    released = {"cuda13", "flax", "equinox", "examples", "benchmarks", "test", "lint"}
    assert released <= set(project["optional-dependencies"])


@functools.cache
def custom_calls_in(version, name):
    program = jax.export.deserialize(bytearray(BLOBS[version, name]))
    return CUSTOM_CALL.findall(program.mlir_module() + program.vjp().mlir_module())


@every_program
def test_targets_exist_and_have_enough_scratch(version, name, native):
    assert custom_calls_in(version, name)
    for target, shape, dtype, results in custom_calls_in(version, name):
        assert target in native.handlers()
        needed = native.scratch_bytes(target, tuple(map(int, shape.split("x"))), dtype == "f64")
        held = re.findall(r"tensor<(\d+)xui8>", results)
        assert (needed is None) == (not held)
        assert needed is None or needed <= int(held[0])


def test_the_first_release_has_a_program_for_every_target_that_it_emits():
    targets = {call[0] for key in BLOBS if key[0] == "v1" for call in custom_calls_in(*key)}
    pairs = (
        "row_norm",
        "column_norm",
        "batch_norm",
        "batch_training",
        "cross_entropy",
        "sparsemax",
    )
    expected = [f"{op}_{direction}_v1" for op in pairs for direction in ("forward", "backward")]
    expected += ["group_norm_forward_v2", "group_norm_backward_v2", "batch_moments_v1"]
    expected += ["cross_entropy_total_v1", "pointwise_loss_v1"]
    assert targets == {f"jax_norms_{target}" for target in expected}


def results_and_gradients(function, arguments):
    results, pull_back = jax.vjp(function, *arguments)
    # Multiples of 1/8, which every dtype holds exactly.
    cotangents = jax.tree.map(
        lambda y: (jnp.round(8 * normal(y.shape, seed=9)) / 8 + 1 / 8).astype(y.dtype), results
    )
    gradients = [g for g in pull_back(cotangents) if g.dtype != jax.dtypes.float0]
    return jax.tree.leaves((function(*arguments), results, gradients))


@pytest.mark.gpu
@every_program
def test_programs_run(version, name):
    program, stored = PROGRAMS[name], jax.export.deserialize(bytearray(BLOBS[version, name]))
    arguments = program.arguments()
    with jax.enable_x64(program.dtype == "float64"):
        got = jax.device_get(results_and_gradients(jax.jit(stored.call), arguments))
    with jax.enable_x64(True), on_cpu():
        exact = [x if x.dtype.kind == "i" else wide(x) for x in arguments]
        plain = jax.jit(functools.partial(program.op, implementation="xla"))
        expected = jax.device_get(results_and_gradients(plain, exact))
    for one, other in zip(got, expected, strict=True):
        assert_close(one, other, magnitude=4 * abs(other).max())

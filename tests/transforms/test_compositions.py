"""Random compositions of transformations, on and off a mesh, against plain `jax.numpy`.

The seeds are fixed. JAX_NORMS_EXAMPLES sets how many each op gets.
"""

import dataclasses
import functools
import math
import os
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_close
from devices import on_cpu
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plain import TWINS

pytestmark = pytest.mark.usefixtures("quick_compiles")

every_twin = pytest.mark.parametrize("name", TWINS)
SEEDS = int(os.environ.get("JAX_NORMS_EXAMPLES", 4))
every_seed = pytest.mark.parametrize("seed", range(SEEDS))

COUNT = 3  # Examples in a vmap, and steps in a scan.


@dataclasses.dataclass(frozen=True)
class Program:
    """`build(op)` is a function from `arguments` to a list. `steps` names it in a failure."""

    build: Callable
    arguments: list
    steps: tuple = ()

    def then(self, step, transform):
        return Program(lambda op: transform(self.build(op)), self.arguments, (*self.steps, step))


def some_of(rng, items):
    items = list(items)
    return sorted(rng.sample(items, rng.randint(1, len(items))))


def using_some_results(rng, twin, arguments):
    used = some_of(rng, range(len(twin.results)))

    def build(op):
        return lambda *arguments: [jax.tree.leaves(op(*arguments))[i] for i in used]

    return Program(build, arguments, (f"results {used}",))


def varied(x, axis):
    """COUNT different versions of an argument. Labels stay in range."""
    versions = [x // (i + 1) if x.dtype.kind == "i" else x * (1 - i / 4) for i in range(COUNT)]
    return jnp.stack(versions, axis)


def with_vmap(rng, program):
    mapped = some_of(rng, range(len(program.arguments)))
    arguments = enumerate(program.arguments)
    return mapped_over(
        program, [rng.randint(0, x.ndim) if i in mapped else None for i, x in arguments]
    )


def mapped_over(program, in_axes, out_axes=0):
    def transform(f):
        def mapped(*arguments):
            pairs = zip(arguments, in_axes, strict=True)
            given = [x if axis is None else varied(x, axis) for x, axis in pairs]
            return jax.vmap(f, in_axes, out_axes)(*given)

        return mapped

    return program.then(f"vmap {in_axes}", transform)


def with_grad(rng, program):
    floating = (i for i, x in enumerate(program.arguments) if x.dtype.kind == "f")
    return differentiated(program, some_of(rng, floating))


def differentiated(program, wrt):
    def transform(f):
        def scalar(*arguments):
            return sum(jnp.sin(result / 4 + 1).sum() for result in f(*arguments))

        return lambda *arguments: jax.tree.leaves(jax.value_and_grad(scalar, wrt)(*arguments))

    return program.then(f"grad {wrt}", transform)


def with_scan(rng, program):
    scanned = some_of(rng, range(len(program.arguments)))

    def transform(f):
        def looped(*arguments):
            def step(_, slices):
                return None, f(*(slices.get(i, x) for i, x in enumerate(arguments)))

            return jax.lax.scan(step, None, {i: varied(arguments[i], 0) for i in scanned})[1]

        return looped

    return program.then(f"scan {scanned}", transform)


def with_checkpoint(rng, program):
    return program.then("checkpoint", jax.checkpoint)


def with_jit(rng, program):
    return program.then("jit", jax.jit)


def composed(rng, program, required):
    """The required transformations and some more, in any order."""
    others = [with_vmap, with_grad, with_scan, with_checkpoint, with_jit]
    steps = [*required, *rng.sample(others, rng.randint(0, 3))]
    for step in rng.sample(steps, len(steps)):
        program = step(rng, program)
    print(program.steps)
    return program


def assert_same_values(got, program, plain):
    with on_cpu():
        expected = jax.device_get(jax.jit(program.build(plain))(*program.arguments))
    largest = max(np.abs(x).max() for x in expected)
    # Both sides are float32, and a second derivative of a norm cancels most of its terms.
    assert_trees_close(jax.device_get(got), expected, magnitude=100 * max(largest, 1))


@every_seed
@every_twin
def test_a_random_composition(name, seed, through_primitives):
    check_composition(name, seed, [with_vmap, with_grad], through_primitives)


@pytest.mark.parametrize("seed", range(3 * SEEDS))
@pytest.mark.parametrize("name", [name for name, twin in TWINS.items() if len(twin.results) > 1])
def test_several_results_under_vmap_inside_grad(name, seed):
    """Only in this order do the cotangents of mapped and unmapped results meet."""

    def with_both(rng, program):
        return differentiated(with_vmap(rng, program), (0, 1, 2))

    with on_cpu():
        check_composition(name, seed, [with_both], None)


def check_composition(name, seed, required, implementation):
    rng, twin = random.Random(f"{name} {seed}"), TWINS[name]
    rows = (4, 3)[: rng.randint(twin.fewest_rows, 2)]
    program = using_some_results(rng, twin, twin.draw({"r": rows, "c": (8,), "w": (5,)}, seed))
    program = composed(rng, program, required)
    ours = program.build(functools.partial(twin.ours, implementation=implementation))
    assert_same_values(jax.jit(ours)(*program.arguments), program, twin.plain)


@pytest.mark.parametrize(
    ("name", "in_axes"),
    [
        ("add_rms_norm", (None, None, 0)),
        ("batch_norm_training", (None, 0, None)),
        ("batch_norm_training", (None, None, 0)),
    ],
    ids=str,
)
def test_results_that_no_mapped_argument_reaches(name, in_axes, through_primitives):
    """They stay unmapped, and their cotangent counts once."""
    twin = TWINS[name]
    arguments = twin.draw({"r": (4,), "c": (8,)}, 0)
    out_axes = (0, *[None] * (len(twin.results) - 1))
    program = mapped_over(Program(lambda op: op, arguments), in_axes, out_axes)
    program = differentiated(program, (0, 1, 2))
    ours = program.build(functools.partial(twin.ours, implementation=through_primitives))
    assert_same_values(jax.jit(ours)(*arguments), program, twin.plain)


MESH_SHAPES = [(1,), (1, 1), (2,), (1, 2), (4, 1), (2, 2), (2, 1, 2), (2, 2, 2)]


def draw_mesh(rng):
    shape = rng.choice(MESH_SHAPES)
    types = rng.choice(
        [[AxisType.Explicit]] * 2 + [[AxisType.Auto], [AxisType.Explicit, AxisType.Auto]]
    )
    devices = np.array(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    names = ("a", "b", "c")[: len(shape)]
    return Mesh(devices, names, axis_types=tuple(rng.choice(types) for _ in shape))


def draw_specs(rng, mesh, sizes):
    """Gives each mesh axis to an axis of the op whose size it divides, or to none."""
    specs = {axis: [()] * len(shape) for axis, shape in sizes.items()}
    for name, devices in mesh.shape.items():
        free = [
            (axis, i)
            for axis, shape in sizes.items()
            for i, size in enumerate(shape)
            if size % (devices * math.prod(mesh.shape[n] for n in specs[axis][i])) == 0
        ]
        if free and rng.random() < 0.9:
            axis, i = rng.choice(free)
            specs[axis][i] += (name,)
    return specs


@every_seed
@every_twin
@pytest.mark.filterwarnings("ignore:.*cannot form chunks on explicit mesh axes")
def test_a_random_mesh(name, seed, launches):
    rng, twin = random.Random(f"{name} {seed}"), TWINS[name]
    rows = rng.choice([(), (8,), (4, 2), (1, 4), (2, 1, 4)][twin.fewest_rows :])
    sizes = {"r": rows, "c": (8,)} | ({"w": (4,)} if "wc" in twin.arguments else {})
    if rng.random() < 0.3:
        twin, sizes = twin.for_each_example(), sizes | {"e": (4,)}
    mesh = draw_mesh(rng)
    specs = draw_specs(rng, mesh, sizes)
    implementation = rng.choice([None, None, "xla"])

    def sharding(axes):
        return NamedSharding(
            mesh, P(*(s or None for axis in axes.lstrip("l") for s in specs[axis]))
        )

    # An argument after the first may be replicated instead, but for the axis that vmap maps.
    shardings = [
        sharding(axes if i == 0 or axes == "wc" or rng.random() < 0.7 else "e" * ("e" in axes))
        for i, axes in enumerate(twin.arguments)
    ]
    program = using_some_results(rng, twin, twin.draw(sizes, seed))
    program = composed(rng, program, [with_grad])
    print(mesh, sizes, [s.spec for s in shardings], implementation)

    op = functools.partial(twin.ours, implementation=implementation)
    with jax.set_mesh(mesh):
        arguments = jax.device_put(program.arguments, shardings)
        types = jax.make_jaxpr(op)(*arguments).out_avals
        for got, axes in zip(types, twin.results, strict=True):
            assert got == jax.typeof(jax.device_put(np.zeros(got.shape, "f"), sharding(axes)))
        got = jax.device_get(jax.jit(program.build(op))(*arguments))
    assert bool(launches) == (implementation is None)
    assert_same_values(got, program, twin.plain)

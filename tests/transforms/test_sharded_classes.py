"""Both cross-entropies on a mesh of CPUs whose devices each hold some of the classes."""

import functools

import jax
import numpy as np
import pytest
from cases import Case, cases_named, plain_value_and_grad
from checks import assert_trees_close, normal
from jax.sharding import PartitionSpec as P
from loss_checks import random_labels
from meshes import either_mode, make_mesh, run_on

import jax_norms

pytestmark = pytest.mark.usefixtures("quick_compiles", "launches")

TERMS = {"magnitude": 100}
WIDTH, CLASSES, CHUNK = 10, 44, 8
TOKENS = 4 * 6  # On each device: a mesh has 2 shards of the batch and 4 of the classes.


def on_mesh(mode, function, arguments, specs):
    return run_on(make_mesh(mode, data=2), function, arguments, specs)


def linear_case(reduction):
    def op(hidden, kernel, bias, labels, implementation):
        options = {"label_smoothing": 0.1, "ignore_index": 0, "reduction": reduction}
        return jax_norms.linear_cross_entropy(
            hidden,
            kernel,
            labels,
            bias=bias,
            chunk_size=CHUNK,
            implementation=implementation,
            **options,
        )

    def make(*_):
        kernel = normal((WIDTH, CLASSES), deviation=WIDTH**-0.5)
        return normal((8, 6, WIDTH)), kernel, normal((CLASSES,)), random_labels((8, 6), CLASSES)

    return Case(op, make, (True, False, False, True))


LINEAR, LINEAR_EACH = linear_case("mean"), linear_case("none")


def linear_specs(kernel):
    return P("data"), kernel, P(kernel[1]), P("data")


def shapes_of_logits(launches):
    return {shape for name, shape in launches if not name.startswith("linear")}


@cases_named("cross_entropy", "cross_entropy-none")
@pytest.mark.parametrize("mode", ["auto", "explicit", "mixed"])
def test_only_values_of_rows_are_exchanged(case, mode, launches):
    specs = P("data", None, "model"), P("data"), P("data")
    got, exchanged = on_mesh(mode, case.value_and_grad(None), case.arguments(width=CLASSES), specs)
    assert launches == [
        ("class_shard_statistics", (4, 6, CLASSES // 4)),
        ("class_shard_gradient", (4, 6, CLASSES // 4)),
    ]
    assert set(exchanged) == {"all-reduce"}
    assert sum(size for size in exchanged["all-reduce"] if size > 1) <= 4 * TOKENS
    assert_trees_close(got, plain_value_and_grad(case, width=CLASSES), **TERMS)


def padded_distillation(logits, teacher, implementation):
    options = {"beta": 0.5, "num_classes": 30, "implementation": implementation}
    return jax_norms.distillation_loss(logits, teacher, **options)


@cases_named("token_statistics", "soft_cross_entropy", "distillation_loss")
@either_mode
def test_logits_stay_where_they_are(case, mode, launches):
    arguments = case.arguments(width=CLASSES)
    specs = [P("data", None, "model") if x.ndim == 3 else P("data") for x in arguments]
    got, exchanged = on_mesh(mode, case.value_and_grad(None), arguments, specs)
    assert {shape[2] for _, shape in launches} == {CLASSES // 4}
    assert set(exchanged) == {"all-reduce"} and max(exchanged["all-reduce"]) <= 4 * TOKENS
    assert_trees_close(got, plain_value_and_grad(case, width=CLASSES), **TERMS)


@cases_named("linear_token_statistics", "linear_token_loss", "linear_distillation_loss")
@either_mode
def test_every_output_layer_stays_where_it_is(case, mode, launches):
    specs = P("data"), P(None, "model"), P("data")
    got, exchanged = on_mesh(mode, case.value_and_grad(None), case.arguments(width=39), specs)
    assert {shape[-1] for shape in shapes_of_logits(launches)} == {CLASSES // 4}
    assert set(exchanged) == {"all-reduce"}
    assert_trees_close(got, plain_value_and_grad(case, width=39), **TERMS)


@either_mode
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_models_with_different_padding(implementation, mode):
    arguments = normal((8, CLASSES)), normal((8, 32))
    case = Case(padded_distillation, lambda *_: arguments, ())
    got, _ = on_mesh(mode, case.value_and_grad(implementation), arguments, [P("data", "model")] * 2)
    assert_trees_close(got, plain_value_and_grad(case), **TERMS)


@either_mode
def test_devices_may_have_different_numbers_of_tokens(mode):
    *layer, labels = LINEAR.arguments()
    labels[:4], labels[0, 0] = 0, 5  # All but one of the first devices' tokens are ignored.
    got, _ = on_mesh(
        mode, LINEAR.value_and_grad(None), (*layer, labels), linear_specs(P(None, "model"))
    )
    assert_trees_close(got, jax.jit(LINEAR.value_and_grad("xla"))(*layer, labels), **TERMS)


@either_mode
def test_a_middle_axis_over_two_mesh_axes(mode, launches):
    arguments = normal((3, 16, 4)), random_labels((3, 4), 16)
    case = Case(functools.partial(jax_norms.cross_entropy, axis=1), lambda *_: arguments, ())
    specs = P(None, ("model", "data")), P()
    got, exchanged = on_mesh(mode, case.value_and_grad(None), arguments, specs)
    assert shapes_of_logits(launches) == {(3, 2, 4)} and set(exchanged) == {"all-reduce"}
    assert_trees_close(got, plain_value_and_grad(case), **TERMS)


@cases_named("cross_entropy")
def test_uneven_shards_of_the_classes_are_gathered(case, launches):
    def step(logits, *rest):
        logits = jax.lax.with_sharding_constraint(logits, P(None, None, "model"))
        return case.value_and_grad(None)(logits, *rest)

    got, _ = on_mesh("auto", step, case.arguments(width=13), [P()] * 3)
    assert shapes_of_logits(launches) == {(8, 6, 13)}
    assert_trees_close(got, plain_value_and_grad(case, width=13), **TERMS)


@pytest.mark.parametrize(
    ("case", "mode"),
    [(LINEAR, "auto"), (LINEAR, "explicit"), (LINEAR, "mixed"), (LINEAR_EACH, "auto")],
    ids=["auto", "explicit", "mixed", "none"],
)
def test_the_output_layer_stays_where_it_is(case, mode, launches):
    specs = linear_specs(P(None, "model"))
    got, exchanged = on_mesh(mode, case.value_and_grad(None), case.arguments(), specs)
    own = CLASSES // 4
    assert shapes_of_logits(launches) == {(CHUNK, own)}
    assert set(exchanged) == {"all-reduce"}
    statistics = {1, CHUNK, 3 * CHUNK}
    gradients = sorted(size for size in exchanged["all-reduce"] if size not in statistics)
    assert gradients == [own, WIDTH * own, TOKENS * WIDTH]
    assert_trees_close(got, plain_value_and_grad(case), **TERMS)


@either_mode
@pytest.mark.parametrize(
    ("kernel", "own"),
    [(P("data", "model"), CLASSES // 4), (P(None, "data"), CLASSES)],
    ids=["width", "classes"],
)
def test_an_output_layer_sharded_like_the_batch_is_gathered_once(kernel, own, mode, launches):
    step = LINEAR.value_and_grad(None)
    got, exchanged = on_mesh(mode, step, LINEAR.arguments(), linear_specs(kernel))
    assert shapes_of_logits(launches) == {(CHUNK, own)}
    assert [size for size in exchanged["all-gather"] if size != own] == [WIDTH * own]
    assert exchanged["all-reduce"].count(WIDTH * own) == 1
    assert_trees_close(got, plain_value_and_grad(LINEAR), **TERMS)


@pytest.mark.parametrize("kernel", [P("data", "model"), P(None, "data")], ids=["width", "classes"])
def test_plain_jax_takes_the_same_explicit_shardings(kernel, fresh_warnings):
    step = LINEAR.value_and_grad("xla")
    with pytest.warns(RuntimeWarning, match="holds all the logits.* explicit mesh axes"):
        got, _ = on_mesh("explicit", step, LINEAR.arguments(), linear_specs(kernel))
    assert_trees_close(got, plain_value_and_grad(LINEAR), **TERMS)


@either_mode
def test_per_example_gradients_of_a_sharded_output_layer(mode, launches):
    ours, plain = (jax.vmap(LINEAR.value_and_grad(i), (0, None, None, 0)) for i in (None, "xla"))
    got, exchanged = on_mesh(mode, ours, LINEAR.arguments(), linear_specs(P(None, "model")))
    assert {shape[-1] for shape in shapes_of_logits(launches)} == {CLASSES // 4}
    assert set(exchanged) == {"all-reduce"}
    assert_trees_close(got, jax.jit(plain)(*LINEAR.arguments()), **TERMS)


def test_default_chunks_count_the_classes_of_one_device(launches):
    mesh = make_mesh("explicit", data=2)
    types = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))
        for shape, dtype, spec in [
            ((2**16, 8), np.float32, P("data")),
            ((8, 2**17), np.float32, P(None, "model")),
            ((2**16,), np.int32, P("data")),
        ]
    ]
    with jax.set_mesh(mesh):
        jax.jit(jax_norms.linear_cross_entropy).lower(*types)
    assert shapes_of_logits(launches) == {(11008, 2**15)}  # A third of a device's tokens: 1.3 GiB.

"""One small call of every op, for the tests that apply to all of them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal
from devices import on_cpu

import jax_norms


@dataclasses.dataclass(frozen=True)
class Case:
    """A call `op(*arguments, implementation=...)`, whose inputs are `make(seed, rows, width)`."""

    op: Callable
    make: Callable
    batched: tuple[bool, ...]  # Whether each argument's first axis is the batch.
    calls: tuple[int, int] = (1, 2)  # How many custom calls the value takes, and the gradient.
    # These counts under `vmap` or on a mesh, if a composite kernel then runs in several steps.
    steps: tuple[int, int] | None = None

    @property
    def transformed_calls(self):
        return self.steps or self.calls

    def arguments(self, seed=0, rows=8, width=12):
        return self.make(seed, rows, width)

    def function(self, implementation):
        return functools.partial(self.op, implementation=implementation)

    def scalar(self, implementation):
        """Returns a scalar function whose first and second derivatives depend on every result."""

        def scalar(*arguments):
            results = jax.tree.leaves(self.op(*arguments, implementation=implementation))
            return sum(jnp.sum(jnp.sin(result)) for result in results)

        return scalar

    @property
    def floating(self):
        return tuple(i for i, x in enumerate(self.arguments()) if x.dtype == np.float32)

    def value_and_grad(self, implementation):
        return jax.value_and_grad(self.scalar(implementation), self.floating)


def _norm_arguments(seed, rows, width):
    return normal((rows, 6, width), seed=seed), *(normal((width,), seed=seed + i) for i in (50, 99))


def _residual_arguments(seed, rows, width):
    return normal((rows, 6, width), seed=seed + 20), *_norm_arguments(seed, rows, width)


def _adaptive_arguments(seed, rows, width):
    return normal((rows, 6, width), seed=seed), normal((rows, 1, width), seed=seed + 50)


def _gated(x, gate, scale, **options):
    return jax_norms.rms_norm(x, scale, gate=gate, gate_first=True, **options)


def _rotary_arguments(seed, rows, width):
    x, scale, _ = _norm_arguments(seed, rows, width)
    return x, scale, normal((1, 6, width // 2), seed=seed + 7)


def _rotated(x, scale, angles, **options):
    return jax_norms.layer_norm(x, scale, rotary=(jnp.cos(angles), jnp.sin(angles)), **options)


def _scaled_update(x, residual, scale, factor, **options):
    return jax_norms.add_layer_norm(x, residual, scale, update_scale=factor, **options)


def _end_of_block(x, residual, scale, bias, **options):
    options |= {"residual": residual, "activation": "relu"}
    return jax_norms.batch_norm_training(x, scale, bias, **options)[0]


def _sample_arguments(seed, rows, width):
    x, _, bias = _norm_arguments(seed, rows, width)
    return x, normal((rows, width), seed=seed + 7), bias


def _class_arguments(seed, rows, width):
    random = np.random.default_rng(seed)
    labels = random.integers(width, size=(rows, 6), dtype=np.int32)
    return normal((rows, 6, width), seed=seed), labels, random.random((rows, 6), np.float32)


def _weighted_cross_entropy(logits, labels, weights, **options):
    return jax_norms.cross_entropy(logits, labels, weights=weights, ignore_index=1, **options)


def _middle_class_arguments(seed, rows, width):
    logits, _, _ = _class_arguments(seed, rows, width)
    random = np.random.default_rng(seed)
    labels = random.integers(6, size=(rows, width), dtype=np.int32)
    return logits, labels, random.random((rows, width), np.float32)


def _masked_cross_entropy(logits, labels, implementation):
    mask = labels % 3 != 0
    return jax_norms.masked_cross_entropy(logits, labels, mask, implementation=implementation)


LINEAR_OPTIONS = {"ignore_index": 1, "chunk_size": 6, "precision": "highest"}


def _linear_arguments(seed, rows, width):
    hidden, labels, _ = _class_arguments(seed, rows, width)
    return hidden, normal((width, width + 5), seed=seed, deviation=width**-0.5), labels


def _linear_cross_entropy(hidden, kernel, labels, implementation):
    options = {"bias": kernel[0], **LINEAR_OPTIONS}
    return jax_norms.linear_cross_entropy(
        hidden, kernel, labels, implementation=implementation, **options
    )


def _token_statistics(logits, labels, implementation):
    options = {"mask": labels != 1, "temperature": 0.8}
    several = jnp.stack([labels // 2, labels // 3], -1)
    return jax_norms.token_statistics(logits, several, implementation=implementation, **options)[:3]


def _teacher_arguments(seed, rows, width):
    logits, labels, _ = _class_arguments(seed, rows, width)
    return logits, normal(logits.shape, seed=seed + 7), labels


def _distillation_loss(logits, teacher, labels, **options):
    options |= {"labels": labels, "label_weight": 0.3, "ignore_index": 1, "temperature": 2.0}
    return jax_norms.distillation_loss(logits, teacher, **options)


def _soft_cross_entropy(logits, teacher, **options):
    return jax_norms.soft_cross_entropy(logits, teacher**2 / 8, reduction="none", **options)


def _linear_token_statistics(*arguments, **options):
    return jax_norms.linear_token_statistics(*arguments, **LINEAR_OPTIONS, **options)[:3]


def _linear_token_loss(hidden, kernel, labels, **options):
    def token_loss(statistics, advantage):
        return advantage * jnp.exp(statistics.log_prob) - scale * statistics.entropy

    scale, arguments = kernel.mean(), (hidden, kernel, labels, hidden.sum(-1))
    return jax_norms.linear_token_loss(token_loss, *arguments, **LINEAR_OPTIONS, **options)[0]


def _linear_distillation_loss(hidden, kernel, labels, **options):
    teacher = jnp.cos(hidden), jnp.sin(kernel)
    options |= {"labels": labels, "beta": 0.5}
    return jax_norms.linear_distillation_loss(hidden, kernel, *teacher, **LINEAR_OPTIONS, **options)


def _channels_first_arguments(seed, rows, width):
    return normal((rows, 6, width), seed=seed), *(normal((6,), seed=seed + i) for i in (50, 99))


def _pair_arguments(seed, rows, width):
    return tuple(
        np.random.default_rng(seed).uniform(0.05, 0.95, (2, rows, 3, width + 1)).astype(np.float32)
    )


def _batch_norm_inference(x, scale, bias, implementation):
    options = {"mean": scale / 2, "var": 1 + bias**2, "implementation": implementation}
    return jax_norms.batch_norm_inference(x, scale, bias, **options)


def _batch_norm_result(*arguments, implementation):
    """Returns batch norm's result alone, as in a model, where the statistics get no cotangent."""
    options = {"activation": "silu", "implementation": implementation}
    return jax_norms.batch_norm_training(*arguments, **options)[0]


def _pointwise(op, calls=(1, 1), **options):
    return Case(functools.partial(op, **options), _pair_arguments, (True, True), calls)


NORM_BATCHED = (True, False, False)
CASES = {
    "layer_norm": Case(jax_norms.layer_norm, _norm_arguments, NORM_BATCHED),
    "rms_norm": Case(
        functools.partial(jax_norms.rms_norm, activation="silu"), _norm_arguments, NORM_BATCHED
    ),
    "add_layer_norm": Case(jax_norms.add_layer_norm, _residual_arguments, (True, *NORM_BATCHED)),
    "add_rms_norm": Case(
        jax_norms.add_rms_norm, lambda *a: _residual_arguments(*a)[:3], (True, True, False)
    ),
    "layer_norm-adaptive": Case(jax_norms.layer_norm, _adaptive_arguments, (True, True)),
    "rms_norm-gate": Case(_gated, lambda *a: _residual_arguments(*a)[:3], (True, True, False)),
    "layer_norm-rotary": Case(_rotated, _rotary_arguments, NORM_BATCHED),
    "add_layer_norm-scaled": Case(_scaled_update, _residual_arguments, (True, *NORM_BATCHED)),
    "cross_entropy": Case(
        functools.partial(_weighted_cross_entropy, label_smoothing=0.1, z_loss=0.01, softcap=4.0),
        _class_arguments,
        (True, True, True),
        calls=(1, 1),
    ),
    "cross_entropy-none": Case(
        functools.partial(_weighted_cross_entropy, reduction="none"),
        _class_arguments,
        (True, True, True),
    ),
    "cross_entropy-middle": Case(
        functools.partial(_weighted_cross_entropy, axis=1),
        _middle_class_arguments,
        (True, True, True),
        calls=(1, 1),
    ),
    "masked_cross_entropy": Case(
        _masked_cross_entropy, lambda *a: _class_arguments(*a)[:2], (True, True), calls=(1, 1)
    ),
    "linear_cross_entropy": Case(
        _linear_cross_entropy, _linear_arguments, (True, False, True), calls=(1, 1)
    ),
    "token_statistics": Case(_token_statistics, lambda *a: _class_arguments(*a)[:2], (True, True)),
    "distillation_loss": Case(_distillation_loss, _teacher_arguments, (True,) * 3, calls=(1, 1)),
    "soft_cross_entropy": Case(
        _soft_cross_entropy, lambda *a: _teacher_arguments(*a)[:2], (True, True)
    ),
    "linear_token_statistics": Case(
        _linear_token_statistics,
        _linear_arguments,
        (True, False, True),
        calls=(1, 3),  # The backward pass computes the logits again, and so finds their peak again.
    ),
    "linear_token_statistics-saved": Case(
        functools.partial(_linear_token_statistics, recompute=False),
        _linear_arguments,
        (True, False, True),
        calls=(1, 4),  # The backward pass has a branch that does the same.
    ),
    "linear_token_loss": Case(_linear_token_loss, _linear_arguments, (True, False, True)),
    "linear_distillation_loss": Case(
        _linear_distillation_loss, _linear_arguments, (True, False, True), calls=(1, 1)
    ),
    "channel_norm": Case(jax_norms.channel_norm, _channels_first_arguments, NORM_BATCHED),
    "group_norm": Case(
        functools.partial(jax_norms.group_norm, num_groups=2, activation="silu"),
        _norm_arguments,
        NORM_BATCHED,
    ),
    "instance_norm": Case(
        functools.partial(jax_norms.instance_norm, channel_axis=1),
        _channels_first_arguments,
        NORM_BATCHED,
    ),
    "batch_norm_inference": Case(_batch_norm_inference, _norm_arguments, NORM_BATCHED),
    "batch_norm_training": Case(
        functools.partial(jax_norms.batch_norm_training, channel_axis=1),
        _channels_first_arguments,
        NORM_BATCHED,
        calls=(1, 3),
        steps=(2, 4),
    ),
    "batch_norm_training-result": Case(
        _batch_norm_result, _norm_arguments, NORM_BATCHED, steps=(2, 4)
    ),
    "batch_norm_training-residual": Case(
        _end_of_block, _residual_arguments, (True, *NORM_BATCHED), steps=(2, 4)
    ),
    "group_norm-adaptive": Case(
        functools.partial(jax_norms.group_norm, num_groups=2),
        _sample_arguments,
        (True, True, False),
    ),
    "sparsemax": Case(jax_norms.sparsemax, lambda *a: _norm_arguments(*a)[:1], (True,)),
    "mse_loss": _pointwise(jax_norms.mse_loss),
    "l1_loss": _pointwise(jax_norms.l1_loss),
    "smooth_l1_loss": _pointwise(jax_norms.smooth_l1_loss, (1, 2), beta=0.2, reduction="none"),
    "binary_cross_entropy": _pointwise(jax_norms.binary_cross_entropy),
    "binary_cross_entropy_with_logits": _pointwise(jax_norms.binary_cross_entropy_with_logits),
}

# Each differs from another case only in its options, which the rules never look at.
VARIANTS = (
    "rms_norm",
    "add_rms_norm",
    "masked_cross_entropy",
    "instance_norm",
    "mse_loss",
    "l1_loss",
    "binary_cross_entropy",
)
ONE_PER_KERNEL = tuple(
    name
    for name in CASES
    if name not in (*VARIANTS, "layer_norm", "channel_norm", "batch_norm_inference")
)
# Between them these take every way through the rules: several results, unused results, integer
# operands, a gradient from the forward pass, a portable kernel, and kernels that stand for steps.
ONE_PER_RULE = (
    "add_layer_norm",
    "cross_entropy",
    "cross_entropy-none",
    "cross_entropy-middle",
    "linear_cross_entropy",
    "batch_norm_training",
    "batch_norm_training-result",
)


def marks_of(name, on_every_jax=ONE_PER_RULE, only_on_cuda=()):
    return [
        pytest.mark.shares_compilations(name),
        *[pytest.mark.same_rules] * (name not in on_every_jax),
        *[pytest.mark.kernels_only] * (name in only_on_cuda),
    ]


def _marked_cases(names, **options):
    cases = [pytest.param(CASES[name], id=name, marks=marks_of(name, **options)) for name in names]
    return pytest.mark.parametrize("case", cases)


def cases_named(*names):
    return _marked_cases(names, on_every_jax=(names[0], *ONE_PER_RULE))


# These two are for what an op's own code can get wrong. CI runs the second on each kernel under
# every version of JAX, so it is for the few tests that would notice a change in JAX.
every_case = _marked_cases(CASES)
every_case_on_every_jax = _marked_cases(CASES, on_every_jax=ONE_PER_KERNEL)
# These three are for tests of the rules that all ops share.
distinct_cases = _marked_cases(CASES, only_on_cuda=VARIANTS)
one_case_per_kernel = _marked_cases(ONE_PER_KERNEL)
one_case_per_rule = _marked_cases(ONE_PER_RULE)


@functools.cache
def plain_value_and_grad(case, **sizes):
    """Returns the case's value and gradient from plain JAX on a CPU. Call it outside any mesh."""
    with on_cpu():
        return jax.device_get(jax.jit(case.value_and_grad("xla"))(*case.arguments(**sizes)))

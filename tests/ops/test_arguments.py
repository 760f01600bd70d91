"""Bad arguments fail while tracing, with the function, the argument and the cause."""

import jax
import numpy as np
import pytest

import jax_norms

X = np.ones((4, 6), np.float32)
HALF = X[:, :3]
LABELS = np.zeros(4, np.int32)

NORM_ERRORS = [
    ({"x": X.astype(np.int32)}, TypeError, "x must have dtype float32.*got int32"),
    ({"x": X.astype(np.complex64)}, TypeError, "x must be an array of real numbers"),
    ({"x": "text"}, TypeError, "x must be an array"),
    ({"x": [[1.0], [1.0, 2.0]]}, TypeError, "x must be an array"),
    ({"x": np.float32(1)}, ValueError, r"axis must be in range .* shape \(\)"),
    ({"x": X[:, :0]}, ValueError, "must be non-empty"),
    ({"scale": np.ones(4)}, ValueError, r"scale must have shape \(6,\).*got \(4,\)"),
    ({"bias": np.ones((2, 6))}, ValueError, r"bias must have shape \(6,\).*got \(2, 6\)"),
    ({"axis": 2}, ValueError, "axis must be in range.*got 2"),
    ({"axis": (1, -1)}, ValueError, "axis must .* none twice"),
    ({"axis": ()}, ValueError, "axis must name at least one axis"),
    ({"axis": 1.0}, TypeError, "axis must be an integer"),
    ({"epsilon": 0}, ValueError, "epsilon must be positive"),
    ({"epsilon": np.nan}, ValueError, "epsilon must be finite"),
    ({"epsilon": "1e-5"}, TypeError, "epsilon must be a number"),
    ({"scale_offset": np.inf}, ValueError, "scale_offset must be finite"),
    ({"activation": "gelu"}, ValueError, "activation must be one of None, 'relu', 'silu'"),
    ({"gate": X[0]}, ValueError, r"gate must have shape \(4, 6\)"),
    ({"gate": X > 0}, TypeError, "gate must have dtype float32"),
    ({"gate": X, "axis": 0}, ValueError, "axis must be the last axis alone with a gate"),
    ({"gate": X, "rotary": (HALF, HALF)}, ValueError, "gate must not come with rotary"),
    ({"gate_first": True}, ValueError, "gate_first must come with a gate"),
    ({"gate_first": 1, "gate": X}, TypeError, "gate_first must be True or False"),
    ({"rotary": HALF}, TypeError, r"rotary must be a pair \(cos, sin\), got ndarray"),
    ({"rotary": (HALF, X)}, ValueError, r"rotary's sin must .* half of x, \(4, 3\), got \(4, 6\)"),
    ({"rotary": (HALF[0], HALF)}, ValueError, "rotary's cos must have rank 2"),
    ({"rotary": (HALF, HALF), "axis": (0, 1)}, ValueError, "axis must be the last axis alone"),
    ({"rotary": (HALF, HALF), "x": X[:, :5]}, ValueError, "x must have an even last axis"),
    ({"dtype": np.int8}, TypeError, "dtype must be float32.*got int8"),
    ({"implementation": "triton"}, ValueError, "implementation must be one of.*got 'triton'"),
]
SOFTMAX_ERRORS = [
    ({"mask": X}, ValueError, r"mask must have shape \(4,\)"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"temperature": 0}, ValueError, "temperature must be positive"),
    ({"temperature": np.inf}, ValueError, "temperature must be finite"),
    ({"num_classes": 0}, ValueError, "num_classes must be from 1 to the . there are, got 0"),
    ({"num_classes": 7}, ValueError, "num_classes must be from 1 to the . there are, got 7"),
    ({"num_classes": 2.0}, TypeError, "num_classes must be an integer"),
]
TOKEN_ERRORS = [
    *SOFTMAX_ERRORS,
    ({"labels": LABELS[:3]}, ValueError, r"labels must have shape \(4,\).* or one more axis"),
    ({"labels": np.zeros((4, 257), int)}, ValueError, "labels must have from 1 to 256 entries"),
    ({"labels": np.zeros((4, 0), int)}, ValueError, "labels must have from 1 to 256 entries"),
]
DISTILLATION_ERRORS = [
    *SOFTMAX_ERRORS,
    ({"beta": 1.5}, ValueError, "beta must be from 0 to 1"),
    ({"label_weight": 0.5}, ValueError, "label_weight must be 0 without labels"),
    ({"ignore_index": 0}, ValueError, "ignore_index must come with labels"),
    ({"teacher_softcap": -1}, ValueError, "teacher_softcap must be positive"),
]
CROSS_ENTROPY_ERRORS = [
    *SOFTMAX_ERRORS,
    ({"labels": LABELS.astype(np.float32)}, TypeError, "labels must have an integer dtype"),
    ({"labels": LABELS[:3]}, ValueError, r"labels must have shape \(4,\).*got \(3,\)"),
    ({"labels": X}, TypeError, r"integer dtype, got float32 of shape \(4, 6\).* argmax of one-hot"),
    ({"labels": X.astype(int)}, ValueError, r"shape \(4,\).*got \(4, 6\).* argmax of one-hot"),
    ({"labels": LABELS[:1]}, ValueError, r"labels must have shape \(4,\).*got \(1,\)"),
    ({"weights": 2.0}, ValueError, r"weights must .* have that rank and broadcast"),
    ({"weights": np.ones(6)}, ValueError, r"weights must have shape \(4,\)"),
    ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
    ({"reduction": "max"}, ValueError, "reduction must be one of"),
    ({"reduction": "sum", "denominator": 2}, ValueError, 'denominator must .*"mean"'),
    ({"denominator": np.ones(4)}, ValueError, r"denominator must have shape \(\)"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
    ({"z_loss": -1}, ValueError, "z_loss must be at least 0"),
]
ERRORS = {
    "layer_norm": ({"x": X}, NORM_ERRORS),
    "rms_norm": ({"x": X}, NORM_ERRORS),
    "cross_entropy": (
        {"logits": X, "labels": LABELS},
        [
            *CROSS_ENTROPY_ERRORS,
            ({"logits": X[:, :0]}, ValueError, "must be non-empty"),
            ({"axis": (0, 1)}, TypeError, "axis must be an integer"),
        ],
    ),
    "masked_cross_entropy": (
        {"logits": X, "labels": LABELS, "mask": LABELS},
        [
            ({"valid_count": 0}, ValueError, "valid_count must be from 1 to 4"),
            ({"valid_count": np.int64(5)}, ValueError, "valid_count must be from 1 to 4"),
            ({"mask": None}, TypeError, "mask must be an array"),
        ],
    ),
    "add_rms_norm": (
        {"x": X, "residual": X},
        [
            ({"residual": X[0]}, ValueError, r"residual must have shape \(4, 6\)"),
            ({"update_scale": HALF}, ValueError, r"update_scale must have shape \(6,\)"),
        ],
    ),
    "linear_cross_entropy": (
        {"hidden": X, "kernel": X.T, "labels": LABELS},
        [
            *CROSS_ENTROPY_ERRORS,
            ({"kernel": X}, ValueError, r"kernel must have shape \(6, classes\)"),
            ({"bias": X[0]}, ValueError, r"bias must have shape \(4,\)"),
            ({"chunk_size": 0}, ValueError, "chunk_size must be positive"),
            ({"precision": "best"}, ValueError, "precision must be one that"),
        ],
    ),
    "token_statistics": ({"logits": X}, TOKEN_ERRORS),
    "linear_token_statistics": ({"hidden": X, "kernel": X.T}, TOKEN_ERRORS),
    "linear_token_loss": (
        {"token_loss": lambda token: token.entropy, "hidden": X, "kernel": X.T, "labels": LABELS},
        [
            *TOKEN_ERRORS,
            ({"token_loss": X}, TypeError, "token_loss must be callable"),
            ({"token_loss": lambda token: token}, ValueError, "must return one floating scalar"),
            ({"token_loss": lambda token: token.argmax}, ValueError, "one floating scalar"),
            ({"reduction": "none"}, ValueError, "reduction must be one of 'mean', 'sum'"),
        ],
    ),
    "soft_cross_entropy": (
        {"logits": X, "probabilities": X},
        [
            *SOFTMAX_ERRORS,
            ({"probabilities": LABELS}, TypeError, "probabilities must have dtype"),
            ({"probabilities": X[0]}, ValueError, r"probabilities must have shape \(4, 6\)"),
        ],
    ),
    "distillation_loss": (
        {"logits": X, "teacher_logits": X},
        [
            *DISTILLATION_ERRORS,
            ({"teacher_logits": X[:, :4]}, ValueError, "student's 6 classes, unless num_classes"),
            ({"teacher_logits": X[:, :4], "num_classes": 5}, ValueError, "at least num_classes=5"),
        ],
    ),
    "linear_distillation_loss": (
        {"hidden": X, "kernel": X.T, "teacher_hidden": X, "teacher_kernel": X.T},
        [
            *DISTILLATION_ERRORS,
            ({"teacher_hidden": X[:3]}, ValueError, r"teacher_hidden must have shape \(4, 6\)"),
            ({"teacher_kernel": X}, ValueError, r"teacher_kernel must have shape \(6, classes\)"),
            ({"teacher_bias": X[0]}, ValueError, r"teacher_bias must have shape \(4,\)"),
        ],
    ),
    "channel_norm": (
        {"x": X},
        [
            ({"x": X[0]}, ValueError, r"x must have shape \[B, C"),
            ({"scale": X}, ValueError, r"scale must have shape \(6,\)"),
        ],
    ),
    "group_norm": (
        {"x": X, "num_groups": 2},
        [
            ({"num_groups": 4}, ValueError, "num_groups must divide the 6 channels, got 4"),
            ({"num_groups": 0}, ValueError, "num_groups must divide"),
            ({"num_groups": None}, TypeError, "num_groups must be an integer"),
            ({"channel_axis": 0}, ValueError, "channel_axis must not be the batch axis"),
            ({"x": X[0]}, ValueError, "x must have a batch axis and a channel axis"),
            ({"x": np.ones((2, 0, 6))}, ValueError, "must be non-empty"),
        ],
    ),
    "instance_norm": (
        {"x": X},
        [
            ({"bias": np.ones(4)}, ValueError, r"bias must have shape \(6,\)"),
            ({"scale": X[:3]}, ValueError, r"scale must have shape .* or \(4, 6\), got \(3, 6\)"),
        ],
    ),
    "batch_norm_inference": (
        {"x": X, "mean": None, "var": None},
        [
            ({"var": np.ones(4)}, ValueError, "var must have shape"),
            ({"channel_axis": 2}, ValueError, "channel_axis must be in range"),
        ],
    ),
    "batch_norm_training": (
        {"x": X},
        [
            ({"axis_name": "batch"}, ValueError, "axis_name must name an axis"),
            ({"residual": X[0]}, ValueError, r"residual must have shape \(4, 6\)"),
            ({"residual": X > 0}, TypeError, "residual must have dtype float32"),
        ],
    ),
    "sparsemax": (
        {"x": X},
        [
            ({"where": LABELS}, ValueError, "where must broadcast"),
            ({"x": X[:, :0]}, ValueError, "must be non-empty"),
        ],
    ),
    "smooth_l1_loss": (
        {"predictions": X, "targets": X},
        [
            ({"beta": -1}, ValueError, "beta must be at least 0"),
            ({"targets": X[0]}, ValueError, r"targets must have shape \(4, 6\)"),
            ({"targets": X > 0}, TypeError, "targets must have dtype float32"),
        ],
    ),
    "binary_cross_entropy_with_logits": (
        {"logits": X, "targets": X},
        [({"logits": X > 0}, TypeError, "logits must have dtype")],
    ),
}


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        pytest.param(name, good | bad, error, message, id=f"{name}-{'-'.join(bad)}")
        for name, (good, errors) in ERRORS.items()
        for bad, error, message in errors
    ],
)
def test_bad_argument(name, arguments, error, message):
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(jax_norms, name)(**arguments)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("rms_norm", "epsilon", 0.1),
        ("rms_norm", "axis", 0),
        ("cross_entropy", "label_smoothing", 0.1),
        ("cross_entropy", "ignore_index", 1),
        ("token_statistics", "temperature", 0.5),
    ],
)
def test_traced_option(name, option, value):
    function = jax.jit(lambda v: getattr(jax_norms, name)(**ERRORS[name][0], **{option: v}))
    with pytest.raises(TypeError, match=f"{name}: {option} must be static"):
        function(value)


def test_an_argument_for_each_token_must_have_the_rows():
    with pytest.raises(ValueError, match=r"per_token\[1\] must have the rows \(4,\) .*got \(6,\)"):
        jax_norms.linear_token_loss(lambda token, *_: token.entropy, X, X.T, LABELS, X, X[0])


def test_axis_too_long():
    with pytest.raises(ValueError, match=r"at most 2\*\*31 - 1 elements, got 2147483648"):
        jax.eval_shape(jax_norms.rms_norm, jax.ShapeDtypeStruct((2**31,), np.float32))

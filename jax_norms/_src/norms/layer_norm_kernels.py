"""The kernels behind layer and RMS norm, over any axes and with an optional residual."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.extension import call_target
from jax_norms._src.core.frame import INNER, ROWS, SEGMENTS, Frame
from jax_norms._src.core.kernel import Arrays, Call, Kernel, Types
from jax_norms._src.core.op import Op, pull_back
from jax_norms._src.norms.affine import Affine
from jax_norms._src.norms.statistics import STATISTICS, normalize

WIDTH = "width"
"""The role of the normalized axes."""

_DATA = (SEGMENTS, ROWS, WIDTH, INNER)
_PARAMETER = (SEGMENTS, WIDTH)
_PER_ROW = dict.fromkeys(STATISTICS, (SEGMENTS, ROWS, INNER))
_PARAMETER_GRADIENTS = ("d_scale", "d_bias")

# With no more rows in a segment than this, its parameter gradients are about as large as `x`.
_FEW_ROWS = 4


@dataclasses.dataclass(frozen=True)
class NormOptions:
    centered: bool
    epsilon: float
    affine: Affine
    # Of `x`, and of the residual if there is one. A dtype or None would not do in a cache's key,
    # since float64 equals None.
    input_dtypes: tuple[np.dtype, ...]

    @property
    def attributes(self) -> dict[str, Any]:
        return {"centered": self.centered, **self.affine.attributes}


def rounded_sum(x: jax.Array, residual: jax.Array) -> jax.Array:
    compute = compute_dtype(x.dtype, residual.dtype)
    total = x.astype(compute) + residual.astype(compute)
    if x.dtype != residual.dtype or x.dtype == compute:
        return total
    # Without the barrier, XLA would skip the rounding where the total is widened again.
    return jax.lax.optimization_barrier(total.astype(x.dtype))


def _norm(
    frame: Frame,
    options: NormOptions,
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> tuple[jax.Array, Arrays]:
    normalized, statistics = normalize(x, frame.axes(WIDTH), options.epsilon, options.centered)
    return options.affine(normalized, scale, bias).astype(options.affine.dtype), statistics


def _forward_reference(
    frame: Frame,
    options: NormOptions,
    x: jax.Array,
    residual: jax.Array | None = None,
    **parameters: jax.Array,
) -> Arrays:
    results = {}
    if residual is not None:
        x = results["total"] = rounded_sum(x, residual)
    y, statistics = _norm(frame, options, x.astype(compute_dtype(x.dtype)), **parameters)
    return {"y": y, **results, **statistics}


def _backward_reference(
    frame: Frame,
    options: NormOptions,
    x: jax.Array,
    d_y: jax.Array,
    d_total: jax.Array | None = None,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    **_statistics: jax.Array,  # Computed again, so that higher derivatives see through them.
) -> Arrays:
    x = x.astype(compute_dtype(x.dtype))
    gradients = pull_back(
        lambda **primals: _norm(frame, options, **primals)[0], d_y, x=x, scale=scale, bias=bias
    )
    d_x = gradients["d_x"] if d_total is None else gradients["d_x"] + d_total.astype(x.dtype)
    for name, dtype in zip(("d_x", "d_residual"), options.input_dtypes, strict=False):
        gradients[name] = d_x.astype(dtype)
    return gradients


def _rows_forward(options: NormOptions, operands: Arrays, types: Types) -> Arrays:
    return call_target(
        "jax_norms_row_norm_forward_v1",
        [operands.get(name) for name in ("x", "residual", "scale", "bias")],
        {name: types.get(name) for name in ("y", "total", *STATISTICS)},
        epsilon=options.epsilon,
        **options.attributes,
    )


def _rows_backward(options: NormOptions, operands: Arrays, types: Types) -> Arrays:
    if "d_x" in types and "d_residual" in types and len(set(options.input_dtypes)) == 1:
        rest = {name: t for name, t in types.items() if name != "d_residual"}
        gradients = _rows_backward(options, operands, rest)
        return gradients | {"d_residual": gradients["d_x"]}

    return call_target(
        "jax_norms_row_norm_backward_v1",
        [operands.get(name) for name in ("x", "scale", "bias", *STATISTICS, "d_y", "d_total")],
        {name: types.get(name) for name in ("d_x", "d_residual", *_PARAMETER_GRADIENTS)},
        **options.attributes,
    )


def _few_rows_backward(options: NormOptions, operands: Arrays, types: Types) -> Arrays:
    """The kernel writes the gradients of the inputs, and XLA those of the parameters.

    Without those sums, segments that share parameters launch as one segment of many rows.
    """
    frame, dims = Frame(_DATA), NORM.backward.operands
    full = operands["x"].shape
    framed = {
        name: x.reshape(len(x), *frame.shape_of(dims[name], full)[1:])
        for name, x in operands.items()
    }
    gradients = _parameter_gradients(options, framed)
    if rest := tuple(name for name in types if name not in _PARAMETER_GRADIENTS):
        call = Call(NORM.backward, frame, options, tuple(framed), rest, "cuda")
        gradients |= call.launch_named(*framed.values())
    return gradients


def _parameter_gradients(options: NormOptions, operands: Arrays) -> Arrays:
    """Leaves the products to XLA, which fuses them with the sum over segments that may follow."""
    rstd, pivot, offset = (operands.get(name, 0) for name in STATISTICS)
    x, d_y = (operands[name].astype(operands["rstd"].dtype) for name in ("x", "d_y"))
    normalized = ((x - pivot) - offset) * rstd
    parameters = {
        name: jnp.broadcast_to(operands[name], x.shape) if name in operands else None
        for name in ("scale", "bias")
    }
    gradients = pull_back(
        lambda scale=None, bias=None: options.affine(normalized, scale, bias), d_y, **parameters
    )
    return {name: gradient.sum((1, 3)) for name, gradient in gradients.items()}


def _launch_forward(options: NormOptions, operands: Arrays, types: Types) -> Arrays:
    if operands["x"].shape[-1] == 1:
        return _without_inner(_rows_forward, options, operands, types)
    return call_target(
        "jax_norms_column_norm_forward_v1",
        [operands.get(name) for name in ("x", "scale", "bias")],
        {name: types.get(name) for name in ("y", *STATISTICS)},
        epsilon=options.epsilon,
        **options.attributes,
    )


def _launch_backward(options: NormOptions, operands: Arrays, types: Types) -> Arrays:
    segments, rows, _, inner = operands["x"].shape
    if inner == 1:
        needs_sums = any(name in types for name in _PARAMETER_GRADIENTS)
        if segments > 1 and rows <= _FEW_ROWS and needs_sums:
            return _few_rows_backward(options, operands, types)
        return _without_inner(_rows_backward, options, operands, types)
    return call_target(
        "jax_norms_column_norm_backward_v1",
        [operands.get(name) for name in ("x", "scale", "bias", *STATISTICS, "d_y")],
        {name: types.get(name) for name in ("d_x", *_PARAMETER_GRADIENTS)},
        **options.attributes,
    )


def _without_inner(
    launch: Callable[[NormOptions, Arrays, Types], Arrays],
    options: NormOptions,
    operands: Arrays,
    types: Types,
) -> Arrays:
    """Runs a kernel for the last axis. Only parameters, which have rank 2, lack an inner axis."""
    squeezed = {name: x.squeeze(-1) if x.ndim > 2 else x for name, x in operands.items()}
    squeezed_types = {
        n: t.update(shape=t.shape[:-1]) if t.ndim > 2 else t for n, t in types.items()
    }
    results = launch(options, squeezed, squeezed_types)
    return {name: results[name].reshape(result.shape) for name, result in types.items()}


NORM = Op(
    forward=Kernel(
        "norm_forward",
        operands={"x": _DATA, "residual": _DATA, "scale": _PARAMETER, "bias": _PARAMETER},
        results={"y": _DATA, "total": _DATA, **_PER_ROW},
        whole=(WIDTH,),
        reference=_forward_reference,
        launch=_launch_forward,
    ),
    backward=Kernel(
        "norm_backward",
        operands={
            **dict.fromkeys(("x", "d_y", "d_total"), _DATA),
            **dict.fromkeys(("scale", "bias"), _PARAMETER),
            **_PER_ROW,
        },
        results={
            **dict.fromkeys(("d_x", "d_residual"), _DATA),
            **dict.fromkeys(_PARAMETER_GRADIENTS, _PARAMETER),
        },
        whole=(WIDTH,),
        reference=_backward_reference,
        launch=_launch_backward,
    ),
    outputs=("y", "total"),
    saved_as={"total": "x"},
)

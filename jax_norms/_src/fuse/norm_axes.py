"""Which norm has its statistics and its parameters along such axes."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.fuse import views
from jax_norms._src.fuse.polynomials import Poly
from jax_norms._src.fuse.views import Shape, View


@dataclasses.dataclass(frozen=True)
class NormAxes:
    """A public function, and how to call it.

    Attributes:
      shape: The one in which the axes were found. `x` has it, but for `samples`.
      whole: The axes that a device must have all of.
      varying: Those along which a parameter varies.
      samples: How many leading axes group norm must get as one.
    """

    op: str
    shape: Shape
    options: dict[str, Any]
    whole: Collection[int]
    varying: Collection[int]
    samples: int = 1

    @property
    def on_last_axis(self) -> bool:
        return self.options.get("axis") == (len(self.shape) - 1,)

    @property
    def x_shape(self) -> Shape:
        return (math.prod(self.shape[: self.samples]), *self.shape[self.samples :])

    def takes_parameter(self, poly: Poly) -> bool:
        """Whether a row norm's parameters would still be shared by some rows with this one."""
        return _rows_share(
            self.shape, self.whole, {*self.varying, *varying_axes([poly], self.shape)}
        )

    def parameter(self, array: jax.Array) -> jax.Array:
        """From an array that broadcasts to `shape`."""
        array = jax.lax.broadcast_to_rank(array, len(self.shape))
        if "axis" in self.options:
            return array
        channel = self.options["channel_axis"] + self.samples - 1
        each = "batch" not in self.op and math.prod(array.shape[: self.samples]) > 1
        spans = [axis == channel or (each and axis < self.samples) for axis in range(array.ndim)]
        full = [size if span else 1 for size, span in zip(self.shape, spans, strict=True)]
        channels = self.shape[channel]
        return jnp.broadcast_to(array, full).reshape(
            (self.x_shape[0], channels) if each else channels
        )


def varying_axes(polys: Sequence[Poly], shape: Shape) -> set[int]:
    atoms = [atom for poly in polys for atom in poly.atoms()]
    try:
        return {
            a for a in range(len(shape)) if any(x.varies(views.along(shape, [a])) for x in atoms)
        }
    except views.NoViewError:
        return set(range(len(shape)))


def _rows_share(shape: Shape, reduced: Collection[int], varying: Collection[int]) -> bool:
    rows = [axis for axis, size in enumerate(shape) if size > 1 and axis not in reduced]
    return not rows or any(axis not in varying for axis in rows)


def norm_axes(
    shapes: Sequence[Shape], groups: View, centered: bool, affine: Sequence[Poly], given: bool
) -> NormAxes | None:
    """In the shape of the result or in that of `x`. None if these are no parameters of a norm."""
    own = _in_shape(shapes[0], groups, centered, affine, given)
    return (
        own
        if own and own.on_last_axis
        else _in_shape(shapes[1], groups, centered, affine, given) or own
    )


def _in_shape(
    shape: Shape, groups: View, centered: bool, affine: Sequence[Poly], given: bool
) -> NormAxes | None:
    try:
        digits = dict(enumerate(views.by_axis(groups, shape)))
    except views.NoViewError:
        return None
    patterns = {
        axis: tuple(bool(stride) for _, stride in own) for axis, own in digits.items() if own
    }
    kept, reduced, grouped = (
        [axis for axis, own in patterns.items() if own == pattern]
        for pattern in [(True,), (False,), (True, False)]
    )
    varying = varying_axes(affine, shape)
    if len(kept + reduced + grouped) < len(patterns) or len(grouped) > 1 or not reduced + grouped:
        return None

    if centered and grouped + kept:
        channel = (grouped or kept)[-1]
        if varying <= {*kept, channel} and (
            found := _of_channels(shape, channel, digits[channel], kept, reduced, varying, given)
        ):
            return found
    if given or grouped or not _rows_share(shape, reduced, varying):
        return None
    op = "layer_norm" if centered else "rms_norm"
    return NormAxes(op, shape, {"axis": tuple(reduced)}, reduced, varying)


def _of_channels(
    shape: Shape,
    channel: int,
    digits: View,
    kept: list[int],
    reduced: list[int],
    varying: set[int],
    given: bool,
) -> NormAxes | None:
    """For a centred norm whose parameters vary only with the `channel`, and with the samples."""
    samples, grouped = [axis for axis in kept if axis != channel], channel not in kept
    follows_reduced = bool(reduced) and reduced[0] < channel
    if not grouped and not samples and (given or varying or follows_reduced):
        op = "batch_norm_inference" if given else "batch_norm_training"
        return NormAxes(op, shape, {"channel_axis": channel}, (), varying)
    leading = max(samples, default=-1) + 1 or int(shape[0] == 1)
    # Over one axis it is a layer norm, unless its parameters are for the channels alone.
    instances = varying == {channel} or (
        len(reduced) > 1 and (channel in varying or follows_reduced)
    )
    if given or leading > min([*reduced, channel]) or not (grouped or instances):
        return None
    options = {"channel_axis": channel - leading + 1} | (
        {"num_groups": digits[0][0]} if grouped else {}
    )
    op = "group_norm" if grouped else "instance_norm"
    return NormAxes(op, shape, options, range(leading, len(shape)), varying, leading)

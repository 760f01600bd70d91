"""Views: which element of an array stands at each place, after reshapes, transposes and broadcasts.

A view maps one flat index to another. It splits the index into digits, the major one first, and has
a size and a stride for each. Equal maps have equal views, however they were written.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]
View = tuple[tuple[int, int], ...]


def merged(digits: Iterable[tuple[int, int]]) -> View:
    view: list[tuple[int, int]] = []
    for size, stride in digits:
        if view and view[-1][1] == size * stride:
            view[-1] = view[-1][0] * size, stride
        elif size > 1:
            view.append((size, stride))
    return tuple(view)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def identity(size: int) -> View:
    return ((size, 1),) if size > 1 else ()


def along(shape: Shape, axes: Iterable[int]) -> View:
    """The elements of an array that lie along these axes, in their order."""
    return _along(shape, tuple(axes))


@functools.lru_cache(maxsize=4096)
def _along(shape: Shape, axes: tuple[int, ...]) -> View:
    return merged((shape[axis], strides(shape)[axis]) for axis in axes)


@functools.lru_cache(maxsize=4096)
def broadcast(small: Shape, full: Shape, axes: tuple[int, ...] | None = None) -> View:
    """An array whose axes become these `axes` of `full`, by default the same ones."""
    own = dict(zip(range(len(small)) if axes is None else axes, strides(small), strict=True))
    spans = {axis for axis, size in zip(own, small, strict=True) if size > 1}
    return merged((size, own[axis] if axis in spans else 0) for axis, size in enumerate(full))


@functools.lru_cache(maxsize=4096)
def reduced(shape: Shape, axes: tuple[int, ...]) -> View:
    """For each element, the first of those that a reduction over `axes` joins with it."""
    pairs = enumerate(zip(shape, strides(shape), strict=True))
    return merged((size, 0 if axis in axes else stride) for axis, (size, stride) in pairs)


class NoViewError(Exception):
    """A reshape has cut through an axis in a way that no digits describe."""

    def __str__(self) -> str:
        return "a reshape cuts through the axes of a transposed array"


@functools.lru_cache(maxsize=4096)
def composed(view: View, index: View) -> View:
    """`view`, read at the places that `index` gives."""
    starts, digits = strides([size for size, _ in view]), []
    for count, step in index:
        if step == 0:
            digits.append((count, 0))
        for (size, stride), start in zip(view, starts, strict=True):
            low, high = max(start, step), min(start * size, step * count)
            if low < high:
                if (
                    low % start
                    or low % step
                    or high % low
                    or start * size % high
                    or step * count % high
                ):
                    raise NoViewError
                digits.append((high // low, stride * low // start))
    return merged(digits)


def inverse(view: View) -> View | None:
    """None unless it only reorders."""
    digits = zip(view, strides([size for size, _ in view]), strict=True)
    ordered = sorted(((stride, size, place) for (size, stride), place in digits), reverse=True)
    return merged((size, place) for _, size, place in ordered) if all(s for _, s in view) else None


def varies(view: View) -> bool:
    return any(stride for _, stride in view)


def by_axis(view: View, shape: Shape) -> list[View]:
    return [composed(view, along(shape, [axis])) for axis in range(len(shape))]


def spread(array: jax.Array, view: View, shape: Shape) -> jax.Array:
    """The view of an array, in the rank of `shape`, and of size 1 where it only repeats."""
    try:
        axes = [axis if varies(axis) else () for axis in by_axis(view, shape)]
        final = tuple(size if axis else 1 for axis, size in zip(axes, shape, strict=True))
    except NoViewError:
        axes, final = [view], shape
    digits = [digit for axis in axes for digit in axis]
    own = sorted((digit for digit in digits if digit[1]), key=lambda digit: -digit[1])
    if own != digits:
        array = array.reshape([size for size, _ in own])
        array = array.transpose([own.index(digit) for digit in digits if digit[1]])
        array = jnp.expand_dims(array, [i for i, (_, stride) in enumerate(digits) if not stride])
        array = jnp.broadcast_to(array, [size for size, _ in digits])
    return reshaped(array, final)


def reshaped(array: jax.Array, shape: Shape) -> jax.Array:
    """Spares tracing a reshape that does nothing."""
    return array if array.shape == shape else jnp.reshape(array, shape)

"""Every op and its gradient in float64 NumPy, derived by hand. Nothing here uses JAX."""

import math

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def long_sum(array, axes):
    """In extended precision, since NumPy adds along all but the last axis one term at a time."""
    return array.sum(axes, np.longdouble, keepdims=True).astype(np.float64)


def sum_to(array, shape):
    axes = tuple(i for i, size in enumerate(shape) if size != array.shape[i])
    return long_sum(array, axes)


class Affine:
    """activation(normalized * (scale + scale_offset) + bias), with parameters of full rank."""

    def __init__(self, normalized, scale, bias, scale_offset=0.0, activation=None):
        self.normalized, self.scale, self.bias = normalized, scale, bias
        self.factor = 1.0 if scale is None else scale + scale_offset
        self.before_activation = u = normalized * self.factor + (0.0 if bias is None else bias)
        self.y, self.slope = u, 1.0
        if activation == "relu":
            self.y, self.slope = np.maximum(u, 0), u > 0
        elif activation == "silu":
            self.y, self.slope = u * sigmoid(u), sigmoid(u) * (1 + u * sigmoid(-u))

    def gradients(self, d_y):
        """Those of the normalized values, the scale and the bias."""
        d_u = d_y * self.slope
        d_scale = None if self.scale is None else sum_to(d_u * self.normalized, self.scale.shape)
        d_bias = None if self.bias is None else sum_to(d_u, self.bias.shape)
        return d_u * self.factor, d_scale, d_bias


class Normalized:
    def __init__(self, x, axes, epsilon=1e-5, centered=True):
        self.axes, self.centered = axes, centered
        self.mean = self._mean(x) if centered else 0.0
        distance = x - self.mean
        if centered:  # Takes out the rounding of the mean, which the float64 kernels do too.
            distance -= self._mean(distance)
        self.var = self._mean(distance**2)
        self.deviation = np.sqrt(self.var + epsilon)
        self.values = distance / self.deviation

    def gradient(self, g):
        along = self.values * self._mean(g * self.values)
        return (g - along - (self._mean(g) if self.centered else 0)) / self.deviation

    def _mean(self, x):
        return long_sum(x, self.axes) / math.prod(x.shape[axis] for axis in self.axes)


class Standardized:
    """Like `Normalized`, with statistics that are given."""

    def __init__(self, x, mean, var, epsilon=1e-5):
        self.deviation = np.sqrt(var + epsilon)
        self.values = (x - mean) / self.deviation

    def gradient(self, g):
        return g / self.deviation


def cross_entropy(logits, labels, selected=True, label_smoothing=0.0, z_loss=0.0, softcap=None):
    """Each row's loss, and its gradient, with the classes last."""
    classes, a = logits.shape[-1], label_smoothing
    selected = np.broadcast_to(selected, labels.shape)
    logits = np.where(selected[..., None], logits, 0)
    labels = np.where(selected, labels, 0)
    z = logits if softcap is None else softcap * np.tanh(logits / softcap)
    top = z.max(-1, keepdims=True)
    # Extended precision, where there is any, keeps tiny losses good for the float64 kernels.
    shifted = (z - top).astype(np.longdouble)
    log_sum = np.log(np.exp(shifted).sum(-1, keepdims=True))
    log_p, total = shifted - log_sum, top + log_sum

    loss = z_loss * total**2
    if a != 1:
        loss = loss - (1 - a) * np.take_along_axis(log_p, labels[..., None], -1)
    if a != 0:
        loss = loss - a * log_p.mean(-1, keepdims=True)
    target = (1 - a) * (np.arange(classes) == labels[..., None]) + a / classes
    gradient = np.exp(log_p) * (1 + 2 * z_loss * total) - target
    if softcap is not None:
        gradient = gradient / np.cosh(logits / softcap) ** 2
    return (
        np.where(selected, loss[..., 0], 0).astype(np.float64),
        np.where(selected[..., None], gradient, 0).astype(np.float64),
    )


def sparsemax(x, d_y):
    """The projection, by sorting, and its gradient, along the last axis."""
    z = x - x.max(-1, keepdims=True)
    descending = -np.sort(-z, -1)
    thresholds = (descending.cumsum(-1) - 1) / np.arange(1, x.shape[-1] + 1)
    y = np.maximum(z - thresholds.max(-1, keepdims=True), 0)
    support = y > 0
    return y, support * (d_y - d_y.mean(-1, keepdims=True, where=support))


def pointwise(name, p, t, beta=1.0):
    """Each element's loss, and its derivatives for the prediction and the target."""
    d = p - t
    if name == "mse_loss":
        return d**2, 2 * d, -2 * d
    if name == "l1_loss":
        return np.abs(d), np.sign(d), -np.sign(d)
    if name == "smooth_l1_loss":
        slope = np.clip(d / beta, -1, 1)
        return np.where(np.abs(d) < beta, d**2 / (2 * beta), np.abs(d) - beta / 2), slope, -slope
    if name == "binary_cross_entropy":
        yes, no = np.maximum(p, 1e-7), np.maximum(1 - p, 1e-7)
        return -t * np.log(yes) - (1 - t) * np.log(no), (1 - t) / no - t / yes, np.log(no / yes)
    return t * np.logaddexp(0, -p) + (1 - t) * np.logaddexp(0, p), sigmoid(p) - t, -p

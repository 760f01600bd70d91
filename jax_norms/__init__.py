"""Fast normalization and loss kernels for JAX."""

from jax_norms._src.losses.cross_entropy import cross_entropy, masked_cross_entropy
from jax_norms._src.norms.layer_norm import layer_norm, rms_norm

__version__ = "0.1.0"

__all__ = [
    "cross_entropy",
    "layer_norm",
    "masked_cross_entropy",
    "rms_norm",
]

"""Every use of JAX's private API."""

from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive


def lower_with_devices(primitive: Primitive) -> None:
    """Makes JAX tell the lowering which devices it is for, as `custom_partitioning` needs."""
    prim_requires_devices_during_lowering.add(primitive)

"""Where a test's arrays live."""

import jax


def on_cpu():
    """Also for building models and running references, which then cost a GPU no compilations."""
    return jax.default_device(jax.devices("cpu")[0])

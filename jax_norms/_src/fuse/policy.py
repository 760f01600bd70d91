"""Which matches make a training step faster, as measured on whole models on an H100."""

import math
from typing import NamedTuple

from jax_norms._src.fuse.match import Match


class _Rule(NamedTuple):
    fewest: int | None  # Elements of the largest array, on one device. None if it never pays.
    reason: str = "it is so small that a kernel of its own costs what it saves"


_ALONE = _Rule(None, "with no neighbour to take in, XLA's fusions make as few passes")

# The first that fits counts. A key is the end of a function's name, and perhaps one neighbour.
TABLE = {
    ("rms_norm", "rotary"): _Rule(1 << 20),
    ("layer_norm", "rotary"): _Rule(1 << 20),
    ("rms_norm", "gate"): _Rule(1 << 20),
    ("layer_norm", "gate"): _Rule(1 << 20),
    ("layer_norm", "update_scale"): _Rule(1 << 20),
    ("add_rms_norm", None): _Rule(1 << 20),
    ("add_layer_norm", None): _Rule(1 << 20),
    ("rms_norm", None): _ALONE,
    ("layer_norm", None): _ALONE,
    ("group_norm", None): _Rule(1 << 20),
    ("instance_norm", None): _Rule(1 << 20),
    ("batch_norm_training", "residual"): _Rule(1 << 20),
    ("batch_norm_training", "activation"): _Rule(1 << 20),
    ("batch_norm_training", None): _Rule(1 << 20),
    ("batch_norm_inference", None): _Rule(None, "XLA fuses given statistics into their neighbours"),
    ("linear_cross_entropy", None): _Rule(1 << 26),
    ("linear_token_loss", None): _Rule(1 << 26),
    ("linear_token_statistics", None): _Rule(1 << 26),
    ("linear_distillation_loss", None): _Rule(1 << 26),
    ("cross_entropy", None): _Rule(1 << 22),
    ("token_statistics", None): _Rule(1 << 22),
    ("distillation_loss", None): _Rule(1 << 22),
}


def why_not(match: Match) -> str | None:
    """Why a match is left to XLA, or None if it pays."""
    rule = next(
        rule
        for (op, neighbour), rule in TABLE.items()
        if match.op.endswith(op) and neighbour in (None, *match.neighbours)
    )
    mesh = match.data.aval.sharding.mesh
    devices = (
        mesh.size // math.prod(mesh.shape[name] for name in mesh.manual_axes)
        if not mesh.empty
        else 1
    )
    pays = rule.fewest is not None and match.data.size >= rule.fewest * devices
    return match.drawback if pays else rule.reason

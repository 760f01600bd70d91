"""Which matches make a training step faster.

The figures come from `python -m benchmarks.pays` and `python -m benchmarks.steps` on an H100.
"""

import math
from collections.abc import Collection

from jax_norms._src.core.sharding import is_split
from jax_norms._src.fuse.graph import Node, bare, downstream
from jax_norms._src.fuse.loss_calls import Site
from jax_norms._src.fuse.match import Match, Place
from jax_norms._src.fuse.neighbours import Neighbours
from jax_norms._src.fuse.norm_axes import NormAxes
from jax_norms._src.fuse.softmax import ARGMAX, LOGSUMEXP, MEAN_LOGIT

# The fewest elements, in the largest array on one device, from which a match pays. The first key
# that fits counts: the end of a function's name, and perhaps a neighbour.
_FEWEST = {
    ("norm", "rotary"): 2**21,
    ("norm", "gate"): 2**24,
    ("norm", "update_scale"): 2**24,
    ("rms_norm", None): 2**22,
    ("layer_norm", None): 2**22,
    ("group_norm", None): 2**20,
    ("instance_norm", None): 2**20,
    ("batch_norm_training", None): 2**20,
    ("linear_cross_entropy", None): 2**26,
    ("linear_token_loss", None): 2**26,
    ("linear_token_statistics", None): 2**26,
    ("linear_distillation_loss", None): 2**26,
    ("cross_entropy", None): 2**22,
    ("token_statistics", None): 2**22,
    ("distillation_loss", None): 2**22,
}

_NARROWEST = 64  # Entries of a normalized row, or classes.
_PRODUCTS = ("dot_general", "conv_general_dilated")


def why_not(match: Match) -> str | None:
    """Why a match is left to XLA, or None if it pays."""
    if match.drawback:
        return match.drawback
    fewest = next(
        fewest
        for (op, neighbour), fewest in _FEWEST.items()
        if match.op.endswith(op) and neighbour in (None, *match.neighbours)
    )
    mesh = match.data.aval.sharding.mesh
    devices = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    small = match.data.size < fewest * devices
    return "it is so small that a kernel of its own costs what it saves" if small else None


def drawback_of_norm(x: Node, around: Neighbours, axes: NormAxes) -> str | None:
    """A custom call stops XLA from fusing what stands beside it."""
    if axes.op == "batch_norm_inference":
        return "XLA fuses given statistics into what stands beside them"
    if x.shape == axes.shape and any(is_split(x.aval.sharding, axis) for axis in axes.whole):
        return "its normalized axis is sharded, and a kernel would gather it"
    if axes.on_last_axis and (
        axes.shape[-1] < _NARROWEST or (around.rotation and axes.shape[-1] % 16)
    ):
        return "its rows are so narrow, or their halves so ragged, that the kernels gain nothing"
    after = downstream([around.y], lambda node: node.rounds or node.reshapes)
    readers = {node.op for node in after if not (node.rounds or node.reshapes)}
    if readers == {"reduce_sum"}:
        return "its result is only summed, which XLA does without storing it"
    alone = "axis" in axes.options and not around.names
    if alone and not (bare(x).op in _PRODUCTS and readers <= {*_PRODUCTS, "add"}):
        return "with no neighbour to take in, it would only come between XLA's fusions"
    return None


def drawback_of_loss(
    site: Site, kinds: Collection[str], differentiable: bool, place: Place
) -> str | None:
    """`kinds` are those of the statistics that it takes."""
    if site.cut.logits[0].shape[-1] < _NARROWEST:
        return "it has so few classes that the kernels gain nothing"
    if not site.linear:
        alone = set(kinds) <= {LOGSUMEXP, MEAN_LOGIT, ARGMAX}
        return "XLA fuses a logsumexp alone with what comes before it" if alone else None
    if differentiable and site.total is None:
        return "its gradient does not come from one sum over tokens, so it takes a fourth product"
    if differentiable and place.loop:
        return "in a loop, every iteration would keep a gradient of the kernel"
    for head in site.heads.values():
        narrow = all(operand.dtype.itemsize == 2 for operand in head.base.inputs)
        if narrow and head.base.dtype.itemsize > 2 and not head.rounded:
            return "its product keeps the logits in float32, and ours may round them"
    return None


def recomputes(op: str, place: Place) -> bool:
    """Whether the products after this norm should compute its result again for their gradients.

    That takes 2% of a step and saves 9% of its memory. XLA did it with the layer norms of ViT and
    DiT, but keeps the results of RMS norms.
    """
    return op == "add_layer_norm" and not place.checkpoint

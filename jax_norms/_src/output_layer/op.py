"""Makes a differentiable op of the output layer and a head."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core import composite
from jax_norms._src.core.composite import Composite
from jax_norms._src.core.frame import ROWS, SEGMENTS, Dims, Frame
from jax_norms._src.core.kernel import Arrays, Call, Implementation, Kernel
from jax_norms._src.core.lowering import warn_once
from jax_norms._src.core.op import Op
from jax_norms._src.core.partitioning import summed
from jax_norms._src.core.sharding import MeshAxes, broadcast_like, mesh_of, splits
from jax_norms._src.losses.softmax import CLASSES, excludes_rows, has_exact_zeros, narrowed
from jax_norms._src.output_layer.chunks import Chunks
from jax_norms._src.output_layer.head import PER_TOKEN, WIDTH, Head, LinearOptions
from jax_norms._src.output_layer.launch import chunks_of, launch
from jax_norms._src.output_layer.reference import all_at_once, in_plain_chunks

# Below this, moving the kernel takes about as long as the products, so skipping gains little.
_FEW_TO_SKIP = 1024
_SMALL_KERNEL = 2**16  # Entries, whose gradient a loop may as well save.


@dataclasses.dataclass(frozen=True)
class OutputLayer:
    head: Head

    def __call__(
        self, options: LinearOptions, operands: Arrays, factor: jax.Array | None = None
    ) -> Arrays:
        """The head's outputs, in its frame. With a `factor`, `total` takes the place of `loss`."""
        head, implementation = self.head, options.implementation
        frame, operands = head.frame(operands["hidden"].ndim - 1), dict(operands)
        if "weightless" in operands:  # Or junk would reach the kernel's gradient, times a zero.
            finite = (jnp.isfinite(operands[layer.hidden]).all(-1) for layer in head.layers)
            usable = ~operands["weightless"] | functools.reduce(jnp.logical_and, finite)
            operands["selected"] = narrowed(operands.get("selected"), usable)
        operands = head.expand(frame, operands)
        if factor is not None:
            factor = jax.lax.broadcast_to_rank(factor, len(frame.axes(ROWS)))
            factor = frame.expand(factor, PER_TOKEN)
            operands["factor"] = broadcast_like(factor, operands["hidden"], frame, PER_TOKEN)
        if implementation == "xla":
            return self._plain(frame, options, operands)
        kernel = self._composite
        return composite.bind(kernel, frame, options, implementation, operands, kernel.results)

    @property
    def _cost(self) -> str:
        return f"{self.head.name} is using plain XLA, and holds all the logits at once"

    def _chunks(self, frame: Frame, options: LinearOptions, operands: Arrays) -> Chunks:
        types = {
            name: jax.ShapeDtypeStruct(frame.flat_shape(self.head.dims[name][1:], x.shape), x.dtype)
            for name, x in operands.items()
        }
        return chunks_of(self.head, options, types)

    def _plain(self, frame: Frame, options: LinearOptions, operands: Arrays) -> Arrays:
        factor, mesh = operands.pop("factor", None), mesh_of(map(jax.typeof, operands.values()))
        if splits(mesh, mesh.explicit_axes):
            warn_once(self._cost, "implementation='xla' cannot form chunks on explicit mesh axes")
            outputs = self._op(frame, options, "xla", **operands)
        elif not _are_static(operands):
            warn_once(self._cost, "chunks need static shapes, and this export has symbolic ones")
            outputs = self._op(frame, options, "xla", **operands)
        else:
            chunks = self._chunks(frame, options, operands)
            outputs = in_plain_chunks(self.head, frame, options, chunks, operands)
        return outputs if factor is None else _with_total(options, outputs, factor)

    def _repeats_product(self, frame: Frame, options: LinearOptions, operands: Arrays) -> bool:
        """With fewer tokens than the width, the kernel's gradient is larger than the logits.

        Computed in the forward pass, it would be saved for each turn of a loop around the op. So
        the backward pass computes the logits again, which outside a loop XLA merges with the first.
        """
        if not _are_static(operands):
            return False
        chunks = self._chunks(frame, options, operands)
        skips = excludes_rows(operands) and chunks.tokens > _FEW_TO_SKIP
        width = frame.size(operands["hidden"].shape, WIDTH)
        is_few = chunks.tokens < width and chunks.number == 1
        return is_few and chunks.work > _SMALL_KERNEL and not skips

    def _steps(
        self,
        frame: Frame,
        options: LinearOptions,
        implementation: Implementation,
        factor: jax.Array | None = None,
        **operands: jax.Array,
    ) -> Arrays:
        if self._repeats_product(frame, options, operands):
            options = dataclasses.replace(options, repeats_product=True)
        if factor is None or options.repeats_product:
            outputs = self._op(frame, options, implementation, **operands)
            return outputs if factor is None else _with_total(options, outputs, factor)
        keeps_zeros = has_exact_zeros(options.softmax, operands)
        outputs = self._op.total(
            frame,
            options,
            implementation,
            factor,
            operands,
            keeps_zeros=keeps_zeros,
            in_terms=options.in_terms,
        )
        return outputs | {"total": jax.lax.broadcast_to_rank(outputs["total"], factor.ndim)}

    def _over_examples(
        self,
        frame: Frame,
        options: LinearOptions,
        implementation: Implementation,
        **operands: jax.Array,
    ) -> Arrays:
        kernel, in_terms = self._composite, dataclasses.replace(options, in_terms=True)
        outputs = composite.bind(kernel, frame, in_terms, implementation, operands, kernel.results)
        if "total" in outputs and not options.in_terms:
            axes = range(1, len(frame.roles))
            outputs["total"] = jnp.sum(outputs["total"], tuple(axes), keepdims=True)
        return outputs

    def _on_shards(
        self, call: Call, shards: Sequence[jax.Array], mesh_axes: Mapping[str, MeshAxes]
    ) -> Arrays:
        options = dataclasses.replace(call.options, class_axes=mesh_axes[CLASSES])
        results = dataclasses.replace(call, options=options).launch_named(*shards)
        # All but the layers' gradients come from whole rows, which each chunk has merged already.
        layers = {f"d_{name}" for layer in self.head.layers for name in layer.operands}
        partial = {name: x for name, x in results.items() if name in layers}
        merged = {name: x for name, x in results.items() if name not in layers}
        others = {role: axes for role, axes in mesh_axes.items() if role != CLASSES}
        return summed(call, partial, mesh_axes) | summed(call, merged, others)

    def _kernel(
        self, direction: str, saved: Mapping[str, Dims], results: Mapping[str, Dims]
    ) -> Kernel:
        return Kernel(
            f"{self.head.name}_{direction}",
            operands={**self.head.inputs, **self.head.cotangents, **saved},
            results=results,
            whole=self.head.whole,
            reference=functools.partial(all_at_once, self.head),
            launch=functools.partial(launch, self.head),
            on_shards=self._on_shards,
            portable=True,
            reference_cost=self._cost,
            for_device=lambda options, device: dataclasses.replace(options, device=device),
        )

    @functools.cached_property
    def _op(self) -> Op:
        head = self.head
        results = {**head.outputs, "weighted_loss": PER_TOKEN, **head.gradients}
        saved = {name: head.outputs[name] for name in head.saved}
        return Op(
            forward=self._kernel("forward", {}, results),
            backward=self._kernel("backward", saved, head.gradients),
            outputs=tuple(head.outputs),
            plain_whole=head.whole,
        )

    @functools.cached_property
    def _composite(self) -> Composite:
        def reference(frame: Frame, options: LinearOptions, **operands: Any) -> Arrays:
            return self._steps(frame, options, options.implementation, **operands)

        return Composite(
            self.head.name,
            operands={**self.head.inputs, "factor": PER_TOKEN},
            results={"total": (SEGMENTS,), **self.head.outputs},
            whole=self.head.whole,
            reference=reference,
            launch=None,
            steps=self._steps,
            over_examples=self._over_examples,
        )


def _are_static(operands: Arrays) -> bool:
    return all(isinstance(size, int) for x in operands.values() for size in x.shape)


def _with_total(options: LinearOptions, outputs: Arrays, factor: jax.Array) -> Arrays:
    others = {name: x for name, x in outputs.items() if name != "loss"}
    terms = factor * outputs["loss"]
    total = terms if options.in_terms else jnp.sum(terms, keepdims=True)
    return {"total": total, **jax.lax.stop_gradient(others)}

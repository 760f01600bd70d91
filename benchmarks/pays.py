"""Times each kind of match between matrix products, at several sizes, for the policy of `fuse`."""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jax_norms
from benchmarks import report, timing
from benchmarks.models.language import policy_loss
from benchmarks.ops import normal, plain_distillation, plain_statistics, rotate

LAYERS, WIDTH, CLASSES, REPEATS = 6, 512, 32768, 25
BITS = {"norm": (18, 20, 22, 24), "loss": (22, 24, 26, 28)}


def _flax(layer: Any, **options: Any) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def apply(x: jax.Array, vectors: jax.Array) -> jax.Array:
        scale, bias = vectors[:, : x.shape[-1]]
        variables = {
            "params": {"scale": scale, "bias": bias},
            "batch_stats": {"mean": bias, "var": scale},
        }
        return layer(dtype=x.dtype, **options).apply(variables, x, mutable="batch_stats")[0]

    return apply


rms, layer = _flax(nn.RMSNorm), _flax(nn.LayerNorm)
group, instance = _flax(nn.GroupNorm, num_groups=32), _flax(nn.InstanceNorm)
batch = _flax(nn.BatchNorm, use_running_average=False)


def _rotated(x: jax.Array, vectors: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[None, :, None, None] * jnp.linspace(0, 1, 64)
    heads = rms(x.reshape(*x.shape[:2], -1, 128), vectors)
    return rotate(heads, jnp.cos(angles), jnp.sin(angles)).reshape(x.shape)


def _added(norm: Any, x: jax.Array, stream: jax.Array, vectors: jax.Array) -> Any:
    return norm(total := stream + x, vectors), total


# Each takes a product's result, the stream and two vectors, and gives the next operand and stream.
NORMS: dict[str, Callable[..., Any]] = {
    "rms_norm": lambda x, s, v: (rms(x, v), s),
    "layer_norm": lambda x, s, v: (layer(x, v), s),
    "add_rms_norm": functools.partial(_added, rms),
    "add_layer_norm": functools.partial(_added, layer),
    "update_scale": lambda x, s, v: _added(layer, x * v[0].astype(x.dtype), s, v),
    "gate": lambda x, s, v: (rms(x, v) * jax.nn.silu(s), x),
    "rotary": lambda x, s, v: (_rotated(x, v), s),
    "group_norm": lambda x, s, v: (jax.nn.silu(group(x, v)), s),
    "instance_norm": lambda x, s, v: (jax.nn.relu(instance(x, v)), s),
    "batch_norm": lambda x, s, v: (jax.nn.relu(batch(x, v)), s),
    "batch_norm_residual": lambda x, s, v: (jax.nn.relu(batch(x, v) + s),) * 2,
}


def _stack(name: str, x: jax.Array, layers: Any) -> jax.Array:
    stream = x
    for kernel, vectors in layers:
        x, stream = NORMS[name](x @ kernel, stream, vectors)
    return jnp.mean(jnp.square(x @ layers[0][0] + stream), dtype=jnp.float32)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), labels
    ).mean()


LOSSES: dict[str, Callable[..., jax.Array]] = {
    "cross_entropy": lambda z, labels, _: _cross_entropy(z, labels),
    "token_loss": lambda z, labels, _: policy_loss(*plain_statistics(z, labels), -10.0, 1.0).mean(),
    "distillation": lambda z, _, teacher: plain_distillation(z, jax.lax.stop_gradient(teacher)),
}


def _output_layer(name: str, keeps: bool, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
    def logits(hidden: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(hidden @ kernel) if keeps else hidden @ kernel

    return LOSSES[name](logits(hidden), jnp.arange(len(hidden)), logits(hidden[::-1]))


def _problems() -> dict[str, dict[int, tuple[Callable[..., Any], Callable[[], Any]]]]:
    def kernel(seed: int, columns: int) -> jax.Array:
        return (normal(seed, (WIDTH, columns)) / math.sqrt(WIDTH)).astype(jnp.bfloat16)

    def norm_inputs(bits: int) -> Any:
        samples = 2 ** (bits // 2 - 8)
        x = normal(0, (samples, 2**bits // WIDTH // samples, WIDTH), jnp.bfloat16)
        return x, [(kernel(1, WIDTH), jnp.ones((2, WIDTH)))] * LAYERS

    def loss_inputs(bits: int) -> Any:
        return normal(0, (2**bits // CLASSES, WIDTH), jnp.bfloat16), kernel(1, CLASSES)

    functions = {name: functools.partial(_stack, name) for name in NORMS}
    for name in LOSSES:
        functions[name] = functools.partial(_output_layer, name, True)
        functions[f"linear_{name}"] = functools.partial(_output_layer, name, False)
    inputs = {"norm": norm_inputs, "loss": loss_inputs}
    kinds = {name: "norm" if name in NORMS else "loss" for name in functions}
    made = {
        kind: {
            bits: functools.cache(jax.jit(functools.partial(inputs[kind], bits)))
            for bits in BITS[kind]
        }
        for kind in BITS
    }
    return {
        name: {bits: (f, made[kinds[name]][bits]) for bits in BITS[kinds[name]]}
        for name, f in functions.items()
    }


def _speed_up(steps: list[Any], inputs: Any) -> float:
    seconds: list[list[float]] = [[], []]
    for _ in range(REPEATS):
        for step, own in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            jax.block_until_ready([step(*inputs) for _ in range(4)])
            own.append(time.perf_counter() - start)
    return round(statistics.median(seconds[0]) / statistics.median(seconds[1]), 2)


def _run() -> dict[str, Any]:
    timing.require_kernels()
    problems = _problems()

    def compiled(function: Callable[..., Any], inputs: Any) -> Any:
        return pool.submit(jax.jit(jax.value_and_grad(function, (0, 1))).lower(*inputs).compile)

    with ThreadPoolExecutor() as pool:
        steps = {
            (name, bits): [
                compiled(one, inputs()) for one in (f, jax_norms.fuse(f, implementation="cuda"))
            ]
            for name, sizes in problems.items()
            for bits, (f, inputs) in sizes.items()
        }
    rows = {
        name: {
            str(bits): _speed_up([step.result() for step in steps[name, bits]], inputs())
            for bits, (_, inputs) in sizes.items()
        }
        for name, sizes in problems.items()
    }
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "matches": rows}


def _markdown(results: dict[str, Any]) -> str:
    sizes = sorted({bits for row in results["matches"].values() for bits in row})
    lines = (
        [name, *(f"{row[b]:.2f}" if b in row else "" for b in sizes)]
        for name, row in results["matches"].items()
    )
    body = report.table(["Match", *(f"2^{bits}" for bits in sizes)], lines)
    return f"{results['device']}, JAX {results['jax']}.\n\n{body}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pays", description=__doc__)
    report.add_output_options(parser)
    report.publish(parser.parse_args(), _run, "pays", _markdown)


if __name__ == "__main__":
    main()

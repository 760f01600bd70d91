"""Times what `fuse` adds to tracing a deep model. It needs no GPU."""

import argparse
import dataclasses
import gc
import inspect
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_norms
from benchmarks import report
from benchmarks.models.common import cross_entropy
from benchmarks.models.language import QWEN3, Block, Decoder

LAYERS, REPEATS = (30, 300), 7


def _seconds(layers: int, jitted: bool) -> dict[str, float]:
    config = dataclasses.replace(QWEN3, layers=layers)
    model = nnx.eval_shape(lambda: Decoder(config, nnx.Rngs(0)))
    call = Block.__call__ if jitted else inspect.unwrap(Block.__call__)

    def loss(model: Decoder, tokens: jax.Array) -> jax.Array:
        x, rotary = model.start(tokens)
        for block in model.blocks:
            x = call(block, x, rotary)
        return cross_entropy(model.embed.attend(model.norm(x)), tokens).mean()

    def tracing(function: Any) -> float:
        gc.collect()
        start = time.perf_counter()
        # A new function, which no cache knows.
        jax.make_jaxpr(lambda *inputs: function(*inputs))(
            model, jax.ShapeDtypeStruct(config.tokens, jnp.int32)
        )
        return time.perf_counter() - start

    pairs = [(tracing(loss), tracing(jax_norms.fuse(loss))) for _ in range(REPEATS)]
    plain = statistics.median(plain for plain, _ in pairs)
    added = statistics.median(fused - plain for plain, fused in pairs)
    return {"tracing": round(plain, 2), "rewriting": round(added, 2)}


def _run() -> dict[str, Any]:
    rows = [
        {"layers": n, "jitted": jitted, **_seconds(n, jitted)}
        for jitted in (False, True)
        for n in LAYERS
    ]
    return {"jax": jax.__version__, "models": rows}


def _markdown(results: dict[str, Any]) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        name = f"{row['layers']}, {'each jitted' if row['jitted'] else 'unrolled'}"
        return [name, f"{row['tracing']:.2f}", f"{row['rewriting']:.2f}"]

    body = report.table(["Layers", "Tracing", "What `fuse` adds"], map(line, results["models"]))
    return f"JAX {results['jax']}. Times are in seconds.\n\n{body}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rewriting", description=__doc__)
    report.add_output_options(parser)
    report.publish(parser.parse_args(), _run, "rewriting", _markdown)


if __name__ == "__main__":
    main()

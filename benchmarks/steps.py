"""Times the value and gradient of whole models, on jax_norms and on Flax and Optax in turns."""

import argparse
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import optax

from benchmarks import report, timing
from benchmarks.models import MODELS, Model

SIDES = ("ours", "xla")
REPEATS = 15


def _compile(model: Model, side: str) -> Any:
    step = jax.jit(jax.value_and_grad(functools.partial(model.loss, side)))
    return step.lower(*jax.eval_shape(model.inputs)).compile()


@jax.jit
def _relative_difference(ours: Any, theirs: Any) -> jax.Array:
    ours, theirs = optax.tree.cast((ours, theirs), "float32")
    return optax.tree.norm(optax.tree.sub(ours, theirs)) / optax.tree.norm(theirs)


def _measure(name: str, steps: dict[str, Any]) -> dict[str, Any]:
    model = MODELS[name]
    inputs = jax.jit(model.inputs)()
    row: dict[str, Any] = {"name": name}
    results = zip(*(steps[side](*inputs) for side in SIDES), strict=True)
    row["loss_difference"], row["gradient_difference"] = (
        float(_relative_difference(*pair)) for pair in results
    )

    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    for _ in range(REPEATS):
        for side in SIDES:
            start = time.perf_counter()
            jax.block_until_ready(steps[side](*inputs))
            seconds[side].append(time.perf_counter() - start)
    for side in SIDES:
        row[side] = {
            "ms": round(1e3 * statistics.median(seconds[side]), 2),
            "gib": round(steps[side].memory_analysis().temp_size_in_bytes / 2**30, 3),
        }
    return row


def _run(names: list[str]) -> dict[str, Any]:
    timing.require_kernels()
    with ThreadPoolExecutor() as pool:
        steps = {
            name: {side: pool.submit(_compile, MODELS[name], side) for side in SIDES}
            for name in names
        }
    rows = [
        _measure(name, {side: step.result() for side, step in steps[name].items()})
        for name in names
    ]
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "models": rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}"
    )
    report.add_output_options(parser)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(unknown)}")
    report.publish(options, lambda: _run(options.models), "steps", report.steps_markdown)


if __name__ == "__main__":
    main()

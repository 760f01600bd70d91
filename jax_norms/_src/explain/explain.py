"""`explain`: which kernel each use of an op runs, and why."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jax_norms._src.core import extension
from jax_norms._src.core.arguments import Arguments
from jax_norms._src.core.plans import DEFAULT_DEVICE, CustomCall, described_devices
from jax_norms._src.explain.explanation import Explanation, Record
from jax_norms._src.explain.launches import KernelRun, program
from jax_norms._src.explain.parts import Part, notes_in, uses_in

if TYPE_CHECKING:
    from jax_norms._native import Device


def explain(fn: Callable[..., Any], *, device: Any = None) -> Callable[..., Explanation]:
    """Says which kernel each use of an op in `fn` would run on a GPU and why, or why none would.

    `print(explain(step)(params, batch))` traces `step` and runs nothing, so it needs no GPU. Arrays
    may be given as `ShapeDtypeStruct`s, and other arguments reach `fn` as they are.

    Args:
      fn: A function that `jit` could trace. It may use any transformation, loop or mesh.
      device: A JAX GPU, or a name such as `"sm_80"`. By default the local GPU, or else an H100.

    Returns:
      A function of the arguments of `fn`, which gives an `Explanation`. That prints as a table,
      and its `calls` has a record for each use of an op that a result depends on.

    A record has the function's name as `op`, the `shape` and `dtype` of its first argument as the
    caller sees it, and the caller's `"file:line"` as `source`. `runs` is `"cuda"` if the use
    launches any kernel, and `"xla"` if not. `reason` has a line for each kernel, so under `grad`
    one record covers both directions. A use in the body of a loop counts once. Under `fuse`,
    records with `runs="xla"` follow for what it found and left alone.

    Under automatic mesh axes XLA chooses the shards as it compiles, so the reason is that for the
    whole array, and says so. Where `implementation="cuda"` cannot run, this raises as `jit` would.
    """
    check = Arguments("explain")
    if not callable(fn):
        raise check.wrong_type("fn", "be callable", type(fn).__name__)
    name, described = _checked_device(check, device)

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        jaxpr = program(fn, *args, **kwargs)
        records = [_record(parts, described) for parts in uses_in(jaxpr, described)]
        return Explanation([*records, *notes_in(jaxpr.eqns)], name)

    return explained


def _checked_device(check: Arguments, device: Any) -> tuple[str, "Device | None"]:
    """Its name and its facts. Without kernels there is nothing to plan, and no facts."""
    gpus = extension.cuda_devices()
    if device is None:
        device = gpus[0] if gpus else DEFAULT_DEVICE
    if isinstance(device, str):
        if extension.native is None:
            return device, None
        if device not in (known := described_devices()):
            raise check.wrong_value(
                "device", f"be a GPU or one of {', '.join(known)}", repr(device)
            )
        return device, known[device]
    if device not in gpus:
        need = f"be a local NVIDIA GPU, or a name such as {DEFAULT_DEVICE!r}"
        raise check.wrong_value("device", need, repr(device))
    if extension.native is None or extension.kernel_problem():
        return device.device_kind, None
    queried = extension.native.query_device(device.local_hardware_id)
    return queried.name, queried


def _record(parts: Sequence[Part], device: "Device | None") -> Record:
    label, launched = parts[0].label, [launch for part in parts for launch in part.launches]
    reasons = dict.fromkeys(_reason(launch, device) for launch in launched)
    no_kernel = 'implementation="xla"' if label.plain else "no result of its kernels is needed"
    on_cuda = any(isinstance(launch.outcome, CustomCall) for launch in launched)
    return Record(
        op=label.op,
        shape=label.shape,
        dtype=label.dtype,
        source=parts[0].source,
        runs="cuda" if on_cuda else "xla",
        reason="\n".join(reasons) or no_kernel,
    )


def _reason(launch: KernelRun, device: "Device | None") -> str:
    if isinstance(launch.outcome, CustomCall):
        assert device is not None
        plan = launch.outcome.plan(device)
        reason = f"{launch.kernel}: {plan.family}, because {plan.reason}"
    else:
        reason = f"{launch.kernel}: XLA, because {launch.outcome}"
    return (
        f"{reason} (for the whole array: XLA picks the shards)" if launch.shards_unknown else reason
    )

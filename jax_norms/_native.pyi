architectures: str
"""What the kernels were compiled for, as CMake's CUDA_ARCHITECTURES names it."""

cuda_version: int
"""The version of the CUDA runtime inside the module: 1000 * major + 10 * minor."""

def handlers() -> dict[str, dict[str, object]]:
    """For each FFI target, a capsule holding the handler of each of its stages."""

def scratch_bytes(target: str, dims: tuple[int, ...], float64: bool, /) -> int | None:
    """The size of the target's last result, given its first operand. None if it has no scratch."""

def probe_driver() -> tuple[str, str] | None:
    """The name and description of the CUDA error that keeps the runtime from starting, if any."""

def probe_device(ordinal: int, /) -> tuple[str, str] | None:
    """The same for loading the kernels onto this GPU. No other GPU gets a context."""

def override_plans(overrides: dict[str, int], /) -> None:
    """Replaces choices of launch plans in the whole process, for tuning and tests."""

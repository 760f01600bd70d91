architectures: str
"""What the kernels were compiled for, as CMake's CUDA_ARCHITECTURES names it."""

cuda_version: int
"""The version of the CUDA runtime inside the module: 1000 * major + 10 * minor."""

def handlers() -> dict[str, object]:
    """A capsule holding the handler of each FFI target."""

def scratch_bytes(target: str, dims: tuple[int, ...], float64: bool, /) -> int | None:
    """The size of the target's last result, given its first operand. None if it has no scratch."""

def diagnose_device(ordinal: int, /) -> str:
    """Why the kernels cannot run on this GPU and what to do, or an empty string if they can."""

def override_plans(overrides: dict[str, int], /) -> None:
    """Replaces choices of launch plans in the whole process, for tuning and tests."""

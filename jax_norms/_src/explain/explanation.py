"""What `explain` returns, and how that prints."""

import collections
import dataclasses
import os
from typing import Literal

import numpy as np

_HEADINGS = ("uses", "op", "input", "source", "runs", "reason")


@dataclasses.dataclass(frozen=True)
class Record:
    """One use of an op. The docstring of `explain` describes the fields."""

    op: str
    shape: tuple[int, ...]
    dtype: np.dtype
    source: str
    runs: Literal["cuda", "xla"]
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table, with equal records counted together.

    Attributes:
      calls: One record for each use of an op, in the order of the program.
      device: The name of the GPU that they are for.
    """

    calls: list[Record]
    device: str

    def __repr__(self) -> str:
        if not self.calls:
            return "No result depends on a jax_norms op."
        rows = [_HEADINGS]
        for record, count in collections.Counter(self.calls).items():
            array = f"{record.dtype}[{','.join(map(str, record.shape))}]"
            first, *others = record.reason.splitlines()
            source = os.path.basename(record.source)
            rows.append((str(count), record.op, array, source, record.runs, first))
            rows += [("", "", "", "", "", reason) for reason in others]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"On {self.device}:", *lines])

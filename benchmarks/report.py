"""Turns the benchmark's JSON into the tables in the docs."""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

DOCS_PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
DIRECTIONS = {"forward": "Forward", "with_backward": "Forward and backward"}
PEERS = {"torch": "torch.compile", "liger": "Liger"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _label(row: dict[str, Any]) -> str:
    return row["name"].replace(":", " ")


def _against_floor(rows: list[dict[str, Any]], direction: str) -> str:
    peers = [peer for peer in PEERS if any(peer in row[direction] for row in rows)]

    def line(row: dict[str, Any]) -> list[str]:
        times = row[direction]
        return [
            _label(row),
            *(f"{times[n]:.0f}" if n in times else "" for n in ("floor", "ours", "xla", *peers)),
            f"{times['xla'] / times['ours']:.2f}",
            f"{times['ours'] / times['floor']:.2f}",
        ]

    header = ["Workload", "Floor", "jax_norms", "XLA", *(PEERS[peer] for peer in peers)]
    return table([*header, "Speed-up on XLA", "Over floor"], map(line, rows))


def _against_xla(rows: list[dict[str, Any]]) -> str:
    def cells(times: dict[str, float]) -> list[str]:
        ratio = f"{times['ours'] / times['xla']:.2f}"
        return [f"{times['ours']:.1f}", f"{times['xla']:.1f}", ratio]

    header = ["Workload", "Forward", "XLA", "Over XLA", "With backward", "XLA", "Over XLA"]
    lines = ([_label(row), *cells(row["forward"]), *cells(row["with_backward"])] for row in rows)
    return table(header, lines)


def _conditions(results: dict[str, Any]) -> str:
    return (
        f"{results['device']}, JAX {results['jax']}, "
        f"copy rate {results['copy_tb_per_s']:.2f} TB/s. Times are in microseconds."
    )


def sweep_markdown(results: dict[str, Any]) -> str:
    """Sums up each op, and lists what is more than 10% slower than XLA. The JSON has the rest."""
    rows = results["workloads"]

    def spread(ratios: list[float]) -> str:
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    def summary(op: str) -> list[str]:
        own = [row for row in rows if row["name"].startswith(f"{op}:")]
        times = ([row[direction] for row in own] for direction in DIRECTIONS)
        return [op, str(len(own)), *(spread([t["xla"] / t["ours"] for t in ts]) for ts in times)]

    ops = dict.fromkeys(row["name"].split(":")[0] for row in rows)
    slower = [
        [_label(row), title, f"{times['ours']:.1f}", f"{times['xla']:.1f}"]
        for row in rows
        for direction, title in DIRECTIONS.items()
        if (times := row[direction])["ours"] > 1.1 * times["xla"]
    ]
    parts = [
        _conditions(results),
        "The speed-up on XLA, as a geometric mean and a range:",
        table(["Op", "Shapes", *DIRECTIONS.values()], map(summary, ops)),
    ]
    if slower:
        header = ["Workload", "Pass", "jax_norms", "XLA"]
        parts += ["These take over 10% longer than XLA:", table(header, slower)]
    return "\n\n".join(parts)


def markdown(results: dict[str, Any]) -> str:
    large = [row for row in results["workloads"] if not row["small"]]
    small = [row for row in results["workloads"] if row["small"]]
    parts = [_conditions(results)]
    if large:
        for direction, title in DIRECTIONS.items():
            parts += [f"### {title}", _against_floor(large, direction)]
    if small:
        parts += ["### Small inputs", _against_xla(small)]
    return "\n\n".join(parts)


def steps_markdown(results: dict[str, Any]) -> str:
    rows = results["models"]
    sides = [side for side in ("fuse", "by_hand", "convert") if side in rows[0]]

    def speed_up(row: dict[str, Any], side: str) -> float:
        return row["xla"]["ms"] / row[side]["ms"]

    def line(row: dict[str, Any]) -> list[str]:
        xla = row["xla"]
        ratios = (f"{speed_up(row, s):.2f} ({row[s]['gib'] / xla['gib']:.2f})" for s in sides)
        difference = max(row[side]["gradient_difference"] for side in ["xla", *sides])
        return [row["name"], f"{xla['ms']:.1f}", f"{xla['gib']:.1f}", *ratios, f"{difference:.0e}"]

    means = (statistics.geometric_mean(speed_up(row, side) for row in rows) for side in sides)
    titles = ("By hand" if side == "by_hand" else f"`{side}`" for side in sides)
    header = ["Model", "XLA, ms", "XLA, GiB", *titles, "Gradient difference"]
    body = table(
        header, [*map(line, rows), ["Geometric mean", "", "", *(f"{m:.2f}" for m in means), ""]]
    )
    legend = "Each speed-up on XLA has its share of XLA's memory in brackets."
    return f"{results['device']}, JAX {results['jax']}. {legend}\n\n{body}"


def output_layer_markdown(results: dict[str, Any]) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        ms, gib = row["ms"], row["gib"]
        return [
            f"{row['name']} {row['shape']}",
            *(f"{ms[name]:.1f}" for name in ("products", "ours", "xla")),
            f"{ms['xla'] / ms['ours']:.2f}",
            f"{ms['ours'] / ms['products']:.2f}",
            f"{ms['masked'] / ms['ours']:.2f}" if "masked" in ms else "",
            f"{gib['ours']:.2f}",
            f"{gib['xla']:.2f}",
        ]

    header = ["Workload", "Products", "jax_norms", "XLA", "Speed-up on XLA", "Over products"]
    rows = sorted(results["workloads"], key=lambda row: row["name"])
    body = table([*header, "Time with 40% selected", "GiB", "XLA"], map(line, rows))
    return f"{results['device']}, JAX {results['jax']}. Times are in milliseconds.\n\n{body}"


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--load", type=Path, help="read results from this file; time nothing")
    parser.add_argument("--docs", action="store_true", help="rewrite the tables in the docs")


def publish(
    options: argparse.Namespace,
    measure: Callable[[], dict[str, Any]],
    section: str,
    render: Callable[[dict[str, Any]], str],
) -> None:
    results = json.loads(options.load.read_text()) if options.load else measure()
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    if options.docs:
        replace_section(DOCS_PAGE, section, render(results))
    print(render(results))


def replace_section(page: Path, name: str, text: str) -> None:
    """Puts `text` between the page's comments `<!-- name -->` and `<!-- /name -->`."""
    pattern = re.compile(f"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    updated, count = pattern.subn(lambda _: text + "\n", page.read_text())
    if count != 1:
        raise SystemExit(f"{page} has no section marked {name}")
    page.write_text(updated)

"""The tour leaves no kernel out, and sanitize.py passes only a clean run of all of it."""

import re
import sys
from pathlib import Path

import jax
import pytest
import sanitize
from checks import custom_calls, launched_kernels
from kernel_tour import FINISHED, TOUR, take_tour


def kernels_in(module):
    """The mangled names of the kernels in a stripped build, but for the one never launched."""
    names = re.findall(rb"_ZN9jax_norms\w+_kernel\w+", Path(module.__file__).read_bytes())
    return {name.decode() for name in names if b"probe_kernel" not in name}


@pytest.mark.gpu
def test_tour_launches_every_kernel(native):
    launched = set()
    take_tour(lambda label, program, inputs: launched.update(launched_kernels(program, *inputs)))
    assert launched
    assert launched == kernels_in(native)


def test_tour_calls_every_target(native):
    with jax.enable_x64(True):
        called = {target for leg in TOUR for target in custom_calls(leg, *leg.buffers)}
    assert called == set(native.handlers())


CLEAN = "========= ERROR SUMMARY: 0 errors"
RACES = "========= RACECHECK SUMMARY: {0} hazards displayed (0 errors, {0} warnings)"


@pytest.mark.parametrize(
    ("lines", "ending", "verdict"),
    [
        ([FINISHED, CLEAN], "exit 0", "clean"),
        ([FINISHED, RACES.format(0)], "exit 0", "clean"),
        ([FINISHED, RACES.format(10)], "exit 0", "FAILED: 10 hazards"),
        ([FINISHED, "========= ERROR SUMMARY: 2 errors"], "exit 1", "FAILED: 2 errors"),
        ([CLEAN], "exit 0", "FAILED: the tour did not finish"),
        ([FINISHED], "exit 0", "FAILED: the tool gave no summary"),
        ([FINISHED, CLEAN], "exit 139", "FAILED: exit status 139"),
        (["At 0.1 s, crews"], "sleep 60", "FAILED: stopped after 1 s"),
    ],
)
def test_verdicts(lines, ending, verdict, tmp_path, monkeypatch, capsys):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text("\n".join(["#!/bin/sh", *(f"echo '{line}'" for line in lines), ending]))
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    timeout = "1" if "sleep" in ending else "60"
    monkeypatch.setattr(sys, "argv", ["sanitize.py", "racecheck", "--timeout", timeout])
    assert sanitize.main() == (verdict != "clean")
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"racecheck: {verdict}")

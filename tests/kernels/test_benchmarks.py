"""Tests of the benchmarks that compile the kernels and count their instructions without a GPU."""

import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

from hvdarts.benchmarks import kernel_cost, kernel_start
from hvdarts.benchmarks.machine_code import parse_listing
from hvdarts.runtime.exits import run_command
from tests.support import ROOT, error_message_of, run

LISTING = """
  REG:40 STACK:8 SHARED:0
        /*0000*/                   LDC R1, c[0x0][0x28] ;          /* 0x00000a00ff017b82 */
        /*0010*/              @!P0 BRA 0x50 ;                      /* 0x0000000000008947 */
        /*0020*/                   LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0030*/                   FFMA R5, R4, R4, R5 ;
        /*0040*/               @P1 BRA 0x20 ;
        /*0050*/                   FFMA R5, R4, R4, R5 ;
        /*0060*/                   EXIT ;
        /*0070*/                   BRA 0x70;
        /*0080*/                   NOP;
"""


def test_parse_listing_separates_looped_from_unlooped_opcodes():
    code = parse_listing(LISTING)
    assert (code.registers, code.spilled_bytes) == (40, 8)
    assert code.looped == {"LDG.E.128": 1, "FFMA": 1, "BRA": 1}
    assert code.unlooped == {"LDC": 1, "BRA": 1, "FFMA": 1, "EXIT": 1}


@pytest.mark.parametrize("benchmark", [kernel_cost, kernel_start])
def test_bad_arguments_are_refused_before_any_compiling(capsys, benchmark):
    def main(argv):
        return run_command(lambda: benchmark.main(argv))

    for arguments, cause in (
        ([], "at least one cell"),
        (["DARTS_V2", "NOPE"], "NOPE is neither a known cell"),
        (["resnet18"], "not a DARTS cell"),
        (["DARTS_V2", "--nope"], "--nope"),
    ):
        assert cause in error_message_of(capsys, main, *arguments)


@pytest.mark.slow
def test_darts_step_stays_within_its_instruction_budget_and_does_not_spill(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script = ROOT / "benchmarks/kernel_cost.py"
    run([sys.executable, script, "DARTS_V2", "--json", "cost.json"], seconds=1200)
    cost = json.loads(Path("cost.json").read_text())["DARTS_V2"]
    assert 1e9 < cost["warp_instructions"] <= 3.6e9 and cost["launches_that_spill"] == 0
    assert sum(kernel["launches"] for kernel in cost["kernels"].values()) == cost["launches"]


@pytest.mark.slow
def test_kernel_start_passes_on_the_oldest_triton(oldest_triton):
    output = run([sys.executable, ROOT / "benchmarks/kernel_start.py", "DARTS_V2"], seconds=1200)
    assert f"Triton {oldest_triton}\n" in output and " with 0 compiled again" in output

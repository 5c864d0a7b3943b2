"""Counts the instructions that a kernel launch executes, from its disassembled machine code."""

import math
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton

from hvdarts.models.kernels.compiling import compile_job
from hvdarts.models.kernels.launching import KernelLaunch
from hvdarts.models.kernels.tiles import TileConfig

# A rough model of an H100 SXM. It only ranks a launch's tiles, as tuning does on a real GPU.
MULTIPROCESSORS, SHARED_BYTES, BYTES_PER_CYCLE = 132, 233_472, 2.8e6 / 1755
INSTRUCTION_CYCLES, LOAD_CYCLES, ATOMIC_CYCLES = 4, 600, 16
# For each execution unit: a pattern of its opcodes, and the cycles that one instruction takes.
EXECUTION_UNITS = {
    ".": 0.25,
    "FMNMX|FSEL|SEL|PRMT|LOP3|SHF$|[IF]SETP|IADD3|LEA|F2FP|IMNMX|VIMNMX": 0.5,
    "SHFL|LDS|STS|LDG|STG|LDL|STL|RED": 1,
    "F2F$|MUFU|I2F$|F2I": 2,
}
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class MachineCode:
    """A summary of a compiled kernel: its registers, spills and the counts of its opcodes."""

    registers: int
    spilled_bytes: int  # For each thread.
    unlooped: Counter[str]  # The opcodes outside any loop.
    looped: Counter[str]


@cache
def disassemble(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return parse_listing(text)


def parse_listing(text: str) -> MachineCode:
    """Read a kernel's register use and opcode counts from `text`, its disassembly by cuobjdump.

    Opcodes inside loops are counted separately. A loop is the code between a backward branch and
    the branch's target.
    """
    lines = [
        (int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(text)
    ]
    end = max(address for address, opcode, _ in lines if opcode == "EXIT")
    lines = [line for line in lines if line[0] <= end]
    branches = [
        (int(rest.split()[-1], 16), address) for address, op, rest in lines if op.startswith("BRA")
    ]
    unlooped, looped = Counter[str](), Counter[str]()
    for address, opcode, _ in lines:
        in_loop = any(target <= address <= branch for target, branch in branches)
        (looped if in_loop else unlooped)[opcode] += 1
    registers, spilled_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return MachineCode(int(registers), int(spilled_bytes), unlooped, looped)


def _feature_map_bytes(operand: Any) -> int:
    """Return the total bytes of the feature maps in `operand`, a nested tuple of kernel arguments.

    A feature map appears there as a (tensor, int) pair.
    """
    if not isinstance(operand, tuple):
        return 0
    is_feature_map = len(operand) == 2 and isinstance(operand[1], int)
    return operand[0].nbytes if is_feature_map else sum(map(_feature_map_bytes, operand))


class CompiledLaunch:
    """A Triton kernel launch, compiled with fixed block sizes so that its cost can be estimated.

    Before creating an instance, call `set_compile_target` to choose the GPU to compile for.
    """

    def __init__(self, launch: KernelLaunch, tiles: TileConfig) -> None:
        self.launch, self.tiles = launch, tiles
        compiled = compile_job(launch.to_job(tiles))
        self.code, self.shared_bytes = disassemble(compiled.asm["cubin"]), compiled.metadata.shared
        self.grid, sizes, _ = launch.launch_arguments(tiles)
        # A kernel loops either over its tiles of rows or over its blocks of input channels.
        self.iterations = (
            sizes[-1] if launch.is_reduction else math.ceil(launch.channels / tiles.channels)
        )

    def per_warp(self, opcodes: str = ".") -> int:
        """Count one warp's executed instructions whose opcode matches the regex `opcodes`."""
        return sum(
            count * repeats
            for part, repeats in ((self.code.unlooped, 1), (self.code.looped, self.iterations))
            for opcode, count in part.items()
            if re.match(opcodes, opcode.partition(".")[0])
        )

    @property
    def warp_instructions(self) -> int:
        """The number of instructions executed in this kernel launch, summed over its warps."""
        return math.prod(self.grid) * self.tiles.warps * self.per_warp()

    def modelled_cycles(self) -> float:
        """Estimate how many clock cycles this kernel launch takes on an H100.

        The estimate is the Euclidean norm of four cycle counts: for the busiest execution unit, for
        memory traffic, for latency, and for queued atomic additions.
        """
        warps, programs = self.tiles.warps, math.ceil(math.prod(self.grid) / MULTIPROCESSORS)
        by_registers = 4 * (512 // (8 * math.ceil(self.code.registers / 8))) // warps
        resident = min(by_registers, SHARED_BYTES // (self.shared_bytes + 1024), 64 // warps, 32)
        unit_cycles = max(self.per_warp(ops) * cycles for ops, cycles in EXECUTION_UNITS.items())
        busy = programs * warps * unit_cycles
        memory = _feature_map_bytes(self.launch.operands) / BYTES_PER_CYCLE
        waits = 2 + (self.iterations if self.code.looped else 0)
        one_program = self.per_warp() * INSTRUCTION_CYCLES + waits * LOAD_CYCLES
        latency = math.ceil(programs / resident) * one_program
        queue = self.grid[0] * ATOMIC_CYCLES if self.per_warp("RED") else 0
        return math.hypot(busy, memory, latency, queue)

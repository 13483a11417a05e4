"""Reads kernels' machine code with NVIDIA's nvdisasm."""

import importlib.metadata
import io
import re
import subprocess
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import pytest

from sm12x_gemm.core import build
from sm12x_gemm.jit import nvrtc

if not any(importlib.metadata.distributions(name="nvidia-cuda-nvdisasm")):
    pytest.skip("needs nvidia-cuda-nvdisasm", allow_module_level=True)
ELFFile = pytest.importorskip("elftools.elf.elffile").ELFFile

# The kernel's shared section starts with these, which CUDA keeps and the limit for a block does not count.
RESERVED_SHARED_BYTES = 1024

# The attribute of .nv.info that tells a thread's registers: its format, number and size, then a symbol and the count.
REGISTER_COUNT = re.compile(rb"\x04\x2f\x08\x00....(....)", re.DOTALL)

INSTRUCTION_BYTES = 16
INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(@\S+ )?([A-Z][\w.]*)(.*);", re.MULTILINE)
# On an H100, zeros from CS2R were not there after 5 cycles. Where ptxas sees the need, it waits for at least this many.
CS2R_CYCLES = 10


@dataclass(frozen=True)
class Instruction:
    predicated: bool
    opcode: str
    operands: str
    stall: int = 0  # the cycles until the next one starts

    def registers(self):
        """The numbers of the first register that it writes, if any, and of those that it names as sources."""
        first, _, rest = self.operands.partition(",")
        written, read = ("", self.operands) if "[" in first else (first, rest)
        return [{int(number) for number in re.findall(r"\bR(\d+)", part)} for part in (written, read)]

    def is_a(self, pattern):
        """Whether the opcode starts with `pattern`, in whole dotted parts."""
        return bool(re.match(rf"({pattern})(\.|$)", self.opcode))


def _section(cubin, pattern):
    """The one whose name matches, if any."""
    found = [each for each in ELFFile(io.BytesIO(cubin)).iter_sections() if re.fullmatch(pattern, each.name)]
    assert len(found) <= 1, [each.name for each in found]
    return found[0] if found else None


def _disassemble(code, arch):
    tool = next(file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        command = [tool.locate(), "--no-dataflow", "--binary", arch.replace("sm_", "SM"), file.name]
        found = INSTRUCTION.findall(subprocess.check_output(command, text=True))
    upper_halves = memoryview(code).cast("Q")[1::2]
    return [
        Instruction(bool(predicate), opcode, operands, upper >> 41 & 15)
        for (predicate, opcode, operands), upper in zip(found, upper_halves, strict=True)
    ]


@cache
def _compiled(source, compiler):
    """Several tests read the same kernels."""
    return (compiler or nvrtc.compiler_for(source.arch)).compile(source)


def compile_all(sources, compiler=None):
    with ThreadPoolExecutor(build.default_jobs()) as pool:
        return list(pool.map(lambda source: _compiled(source, compiler), sources))


def listings(sources, compiler=None):
    """For kernels of one architecture. nvdisasm takes longer to start than to read ten, so it gets them end to end."""
    (arch,), cubins = {source.arch for source in sources}, compile_all(sources, compiler)
    texts = [_section(cubin, r"\.text\..*").data() for cubin in cubins]
    code, ends = _disassemble(b"".join(texts), arch), list(accumulate(len(text) // INSTRUCTION_BYTES for text in texts))
    return [Listing(cubin, code[start:end], start) for cubin, start, end in zip(cubins, [0, *ends], ends, strict=False)]


class Listing:
    """One kernel. Instructions are known by their positions in `code`, and its branches count from `first`."""

    def __init__(self, cubin, code, first):
        self.code, self._first = code, first
        self.registers = int.from_bytes(REGISTER_COUNT.search(_section(cubin, r"\.nv\.info").data())[1], "little")
        shared = _section(cubin, r"\.nv\.shared\.(?!reserved).*")
        self.static_shared_bytes = max(0, shared["sh_size"] - RESERVED_SHARED_BYTES) if shared else 0

    def find(self, pattern):
        return [at for at, instruction in enumerate(self.code) if instruction.is_a(pattern)]

    def zeros_read_too_soon(self):
        """ptxas forgets how slow a CS2R is once an instruction that may be skipped writes the same registers."""
        for start in (at for at in self.find("CS2R") if "SRZ" in self.code[at].operands):  # the others read a clock
            (low,), cycles = self.code[start].registers()[0], self.code[start].stall
            for instruction in self.code[start + 1 : start + CS2R_CYCLES]:
                writes, reads = (bool({low, low + 1} & each) for each in instruction.registers())
                if reads and cycles < CS2R_CYCLES:
                    yield start
                # What reads the result of a load waits for it, even if it is skipped.
                replaces = writes and (not instruction.predicated or instruction.is_a("LDG|LDS|LDC"))
                if reads or replaces or instruction.is_a("BRA|EXIT"):
                    break
                cycles += instruction.stall

    def _successors(self, at):
        instruction = self.code[at]
        # An indirect branch might go anywhere.
        targets = range(len(self.code)) if instruction.is_a("BRX|BRXU") else []
        if instruction.is_a(r"BRA|CALL\.REL"):
            targets = [int(instruction.operands.split()[-1], 16) // INSTRUCTION_BYTES - self._first]
        conditional = instruction.predicated or (instruction.is_a("BRA") and "," in instruction.operands)
        return targets if instruction.is_a("BRA|BRX|BRXU|EXIT|RET|BPT") and not conditional else [*targets, at + 1]

    def _search(self, start, stops=()):
        """Maps all that can run after `start`, short of passing a stop, to what comes before it on the shortest way."""
        before, queue = {}, deque([start])
        while queue:
            at = queue.popleft()
            for following in [] if at in stops else self._successors(at):
                if following not in before:
                    before[following] = at
                    queue.append(following)
        return before

    def reachable_without(self, pattern):
        """The instructions that a thread can reach without having run one that matches."""
        stops = {at for at in self.find(pattern) if not self.code[at].predicated}
        return [self.code[at] for at in [0, *self._search(0, stops)]]

    def loop_through(self, start):
        """The shortest way round from an instruction to itself, which is the one taken when no wait has to retry."""
        before, loop = self._search(start), [start]
        while before[loop[-1]] != start:
            loop.append(before[loop[-1]])
        return [self.code[at] for at in reversed(loop)]

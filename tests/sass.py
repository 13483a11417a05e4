"""Reads a cubin's machine code with NVIDIA's nvdisasm."""

import importlib.metadata
import re
import subprocess
import tempfile
from collections import deque
from dataclasses import dataclass, replace

# The kernel's shared section starts with these, which CUDA keeps and the limit for a block does not count.
RESERVED_SHARED_BYTES = 1024

LABEL = re.compile(r"(\S+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+ )?([A-Z][\w.]*)(.*);")
UPPER_HALF = re.compile(r"\s+/\* 0x([0-9a-f]{16}) \*/")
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


class Listing:
    """One kernel. Instructions are known by their positions in `code`."""

    def __init__(self, cubin):
        tool = next(file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            text = subprocess.check_output([tool.locate(), "--no-dataflow", "-hex", file.name], text=True)
        self.registers = int(re.search(r"EIATTR_REGCOUNT.*?\.word\s+(0x\w+)", text, re.DOTALL)[1], 16)
        shared = re.search(r"\.section\s+\.nv\.shared\.(?!reserved)(.*?)(//---|\Z)", text, re.DOTALL)
        sizes = re.findall(r"\.zero\s+(\d+)", shared[1]) if shared else []
        self.static_shared_bytes = max(0, sum(map(int, sizes)) - RESERVED_SHARED_BYTES)
        self.code, self._labels = [], {}
        for line in text.splitlines():
            if match := LABEL.fullmatch(line):
                self._labels[match[1]] = len(self.code)
            elif match := INSTRUCTION.match(line):
                self.code.append(Instruction(bool(match[1]), match[2], match[3]))
            elif match := UPPER_HALF.fullmatch(line):
                self.code[-1] = replace(self.code[-1], stall=int(match[1], 16) >> 41 & 15)

    def find(self, pattern):
        return [at for at, instruction in enumerate(self.code) if instruction.is_a(pattern)]

    def zeros_read_too_soon(self):
        """ptxas forgets how slow a CS2R is once an instruction that may be skipped writes the same registers."""
        for start in self.find("CS2R"):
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
        # An indirect branch might go to any label.
        targets = list(self._labels.values()) if instruction.is_a("BRX|BRXU") else []
        if instruction.is_a(r"BRA|CALL\.REL"):
            targets = [self._labels[name] for name in re.findall(r"[.$][\w$]+", instruction.operands)]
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

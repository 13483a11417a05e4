"""The GEMM problem and its limits."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from ...base.formats import FLOAT32_BLOCKS, FLOAT32_ROWS, NVFP4_SCALES, FloatType, ScaleFormat, ValueType
from ...core.problem import Problem

MAX_M, MAX_N, MAX_K, MAX_GROUPS = 1 << 28, 1 << 24, 1 << 20, 1 << 16
K_MULTIPLES: dict[ValueType, int] = {"e4m3": 16, "e2m1": 32, "bf16": 8}  # 16 bytes of a row
NVFP4_K_MULTIPLE = 64  # a word of a row's scales
DEFAULT_ALIGNMENT = 128  # of every problem that is not in a contiguous layout
K_GROUPED_DEPTH = 4096  # the K of every k_grouped problem. It only guides planning: the real ones come from the device

# dense: one matrix. batched: equal groups (einsum). masked: a row count for each group.
# indexed and psum: experts' rows one after another, told by an expert for each row or an end for each expert.
# k_grouped: groups one after another along K. k_sliced: each group adds up the products of a run of matrices.
Grouping = Literal["dense", "batched", "masked", "indexed", "psum", "k_grouped", "k_sliced"]


@dataclass(frozen=True, slots=True)
class Heads:
    """The product's columns come in heads of left + right, and d has `gap` more between the two, which are skipped."""

    left: int
    gap: int
    right: int

    def width_of_d(self, n: int) -> int:
        return n + n // (self.left + self.right) * self.gap

    def are_multiples_of(self, columns: int) -> bool:
        return not (self.left % columns or self.gap % columns or self.right % columns)


@dataclass(frozen=True, slots=True)
class GemmProblem(Problem):
    kind: ClassVar[str] = "gemm"
    is_tunable: ClassVar[bool] = True

    m: int  # dense, batched: rows of a group. masked: the expected rows of a group. indexed, psum: rows in all
    n: int
    k: int
    sfa: ScaleFormat | None = FLOAT32_ROWS  # both None for bf16, where A is bf16 too
    sfb: ScaleFormat | None = FLOAT32_BLOCKS
    b_type: ValueType = "e4m3"
    out_type: FloatType = "bf16"
    grouping: Grouping = "dense"
    groups: int = 1
    alignment: int = DEFAULT_ALIGNMENT  # indexed, psum: each expert's rows start at a multiple of this
    accumulate: bool = False  # c is given
    aligned: bool = True  # every row of d starts and ends on a 16-byte boundary
    b_transposed: bool = False  # bf16 only: N is B's contiguous dimension
    invariant: bool = False  # a row's bits must not depend on m
    quantises: FloatType | None = (
        None  # only stored files have one. It told of a kernel that is gone, and changes no plan
    )
    a_fp4: bool = False  # A is e2m1, where it would be e4m3
    heads: Heads | None = None
    a_transposed: bool = False  # bf16 only: M is A's contiguous dimension
    stacked: bool = False  # k_grouped FP8: each group of A and B is stored whole before the next
    whole_rows: bool = False  # each scale is the same all along K, so a kernel may apply it once

    @property
    def is_nvfp4(self) -> bool:
        return self.sfb == NVFP4_SCALES

    @property
    def has_fixed_k(self) -> bool:
        return self.grouping not in ("k_grouped", "k_sliced")

    @property
    def has_padding(self) -> bool:
        """Whether only the device knows which rows are real."""
        return self.grouping in ("masked", "indexed", "psum")

    @property
    def needs_tiles(self) -> bool:
        """Whether it has something that the stream kernel lacks."""
        return self.a_transposed or self.b_transposed or self.a_fp4 or not self.has_fixed_k

    @property
    def k_multiple(self) -> int:
        return NVFP4_K_MULTIPLE if self.is_nvfp4 else K_MULTIPLES["e2m1" if self.a_fp4 else self.b_type]

    def describe(self) -> str:
        groups = "" if self.grouping == "dense" else f" of {self.groups}"
        scales = f" {self.sfa} {self.sfb}" if self.sfa else ""
        tokens = " from e2m1" if self.a_fp4 else ""
        return f"{self.n}x{self.k} {self.grouping}{groups} {self.b_type}{scales}{tokens}{' by row' * self.whole_rows}"

    def requirements(self) -> dict[str, bool]:
        scales, multiple = (self.sfa, self.sfb), self.k_multiple
        head = self.heads.left + self.heads.right if self.heads else 1
        return {
            f"N must be 1 to {MAX_N}": 1 <= self.n <= MAX_N,
            f"K must be a multiple of {multiple}, up to {MAX_K}": self.k in range(0, MAX_K + 1, multiple),
            f"there must be 1 to {MAX_GROUPS} groups": 1 <= self.groups <= MAX_GROUPS,
            "the alignment must be positive": self.alignment > 0,
            "bf16 has no scales, and other types two": scales.count(None) == 2 * (self.b_type == "bf16"),
            "scales are not fp16": all(each.type != "f16" for each in scales if each),
            "only bf16 can be transposed": self.b_type == "bf16" or not (self.a_transposed or self.b_transposed),
            "a transposed A has no padding rows": not self.a_transposed or not self.has_padding,
            "an FP4 A has scales": not self.a_fp4 or self.b_type != "bf16",
            "FP8 scales are NVFP4's, on two FP4 operands": (
                self.sfa == NVFP4_SCALES and self.a_fp4 and self.b_type == "e2m1"
                if self.is_nvfp4
                else all(each.type != "e4m3" for each in scales if each)
            ),
            "N must be a whole number of heads": head > 0 and self.n % head == 0,
            "aligned heads are multiples of 8": not (self.heads and self.aligned) or self.heads.are_multiples_of(8),
            f"a k_grouped problem has a K of {K_GROUPED_DEPTH}": self.grouping != "k_grouped"
            or self.k == K_GROUPED_DEPTH,
            "only FP8 groups along K are stacked": not self.stacked
            or (self.grouping, self.b_type) == ("k_grouped", "e4m3"),
            "scales of whole rows are a dense GEMM's, with a depth of 128": not self.whole_rows
            or (self.grouping == "dense" and all(each and each.depth == 128 for each in scales)),
            "only bf16 is sliced": self.grouping != "k_sliced" or self.b_type == "bf16",
            "an empty K is for the stream kernel, which takes no FP4 A, transposing or range of K": (
                not self.needs_tiles or self.k > 0
            ),
            "a scale covers 1, 32 or 128 rows and a depth of 32 or 128": (
                self.is_nvfp4 or all(each.rows in (1, 32, 128) and each.depth in (32, 128) for each in scales if each)
            ),
        }

    def for_any_m(self) -> "GemmProblem":
        return replace(self, m=1, alignment=DEFAULT_ALIGNMENT)

    def batch_invariant(self) -> "GemmProblem":
        return replace(self, invariant=True)

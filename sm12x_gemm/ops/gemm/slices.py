"""The sum of many matrices' products. Its few tiles would leave SMs idle, so groups of tiles share the matrices."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, FloatType
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from ...core.parameters import I32, I64, POINTER, Struct
from ...core.plan import Plan
from ...core.problem import Problem
from .checks import check_outputs
from .operands import Operands, empty_k_launch, gemm_launch, has_aligned_rows
from .problem import K_MULTIPLES, MAX_K, GemmProblem
from .transpose import check_strides, k_major

MAX_PRODUCTS = 1 << 30  # in each sum
TILE_SIDE = 128  # of the tiles that such a problem is likely to get


@dataclass(frozen=True, slots=True)
class AddPartsProblem(Problem):
    kind: ClassVar[str] = "add_parts"

    out_type: FloatType = "f32"

    def describe(self) -> str:
        return "adding of partial sums"


@dataclass(frozen=True, kw_only=True)
class AddPartsPlan(Plan):
    template: ClassVar[str] = "gemm/add_parts.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("parts", "c", "d"), POINTER),
        **dict.fromkeys(("c_stride", "d_stride"), I64),
        **dict.fromkeys(("count", "m", "n"), I32),
    )

    problem: AddPartsProblem

    @property
    def threads(self) -> int:
        return 512


@planner.plan.register
def _plan(problem: AddPartsProblem, gpu: Gpu) -> AddPartsPlan:
    return AddPartsPlan(problem=problem)


@operation("sum_of_products", inputs=("a", "b", "c"), outputs=("d",))
def sum_of_products(arguments: Arguments) -> list[Launch]:
    a, b = (arguments.tensor(name, [torch.bfloat16], 3) for name in "ab")
    (slices, m, k), n = a.shape, b.shape[1]
    arguments.shape("b", (slices, n, k), f"for a of {tuple(a.shape)}")
    if k % K_MULTIPLES["bf16"]:
        raise arguments.error(f"a has shape {tuple(a.shape)}, but K must be a multiple of {K_MULTIPLES['bf16']}.")
    arguments.limit("K (the columns of a)", k, MAX_K)
    arguments.limit("the number of products in each sum", slices * k, MAX_PRODUCTS)
    c, d = check_outputs(arguments, "mn", 1, m, n)
    check_strides(arguments, "a", a)
    check_strides(arguments, "b", b)
    arguments.check_device()
    if not d.numel():
        return []

    # The number of parts follows M, and decides the order of summing.
    invariant, sms = environment().batch_invariant, arguments.sms
    shared_by = sms // (ceil_div(m, TILE_SIDE) * ceil_div(n, TILE_SIDE))
    count = 1 if invariant or not k else max(1, min(slices, shared_by))
    operands = Operands(("a", a), ("b", b), ("d", d), ("c", c))
    if count > 1:
        operands = Operands(("a", a), ("b", b), ("parts", arguments.scratch("parts", (count, m, n), torch.float32)))
    first_d = operands.d[1]
    problem = GemmProblem(
        m,
        n,
        k,
        None,
        None,
        "bf16",
        FLOAT_TYPES[first_d.dtype],
        "k_sliced",
        count,
        accumulate=operands.c[1] is not None,
        aligned=has_aligned_rows(first_d),
        invariant=invariant,
    )
    if not slices * k:
        return [empty_k_launch(arguments, problem, operands)]
    launches: list[Launch] = []
    operands = operands._replace(a=k_major(arguments, "a", a, launches), b=k_major(arguments, "b", b, launches))
    launches.append(gemm_launch(arguments, problem, operands, slices))
    if count == 1:
        return launches
    plan: AddPartsPlan = choose(AddPartsProblem(FLOAT_TYPES[d.dtype]), arguments)
    fields = {"parts": "parts", "c": None if c is None else "c", "d": "d", "count": count, "m": m, "n": n}
    fields |= {"c_stride": 0 if c is None else byte_strides(c)[1], "d_stride": byte_strides(d)[1]}
    return [*launches, Launch(plan, min(ceil_div(m * n, plan.threads), 4 * sms), fields)]

"""GEMM plans forced by SM12X_GEMM_KERNEL, _TILE, _STAGES and _SPLIT."""

from dataclasses import replace

from ...base.environment import PREFIX, environment
from ...base.gpus import Gpu
from ...core import planner
from .choice import allowed_plans, can_stream, only_streams, rank, streams
from .plan import GemmPlan
from .problem import GemmProblem


@planner.overridden.register
def _overridden(problem: GemmProblem, gpu: Gpu) -> GemmPlan | None:
    """The best plan that has all that the variables ask for, or None if they ask for nothing."""
    wanted = environment()
    if not wanted.forces_gemm_plans or only_streams(problem):
        return None
    gpu = planner.figures_for(problem, gpu)
    stream = streams(problem, gpu) if wanted.kernel is None else wanted.kernel == "stream"
    kernel = "stream" if stream else "tile"

    def refusal(name: str, value: object, allowed: str) -> ValueError:
        return ValueError(
            f"{PREFIX}{name}={value} does not suit the {kernel} kernel for a {problem.n} x {problem.k} weight on "
            f"{gpu.name}. With the other settings it takes: {allowed}."
        )

    if stream and not can_stream(problem):
        raise refusal("KERNEL", kernel, "tile, as the result must not depend on the batch")
    suitable = allowed_plans(problem.for_any_m(), gpu, stream)
    if wanted.tile:
        tiles = sorted({(plan.block_m, plan.block_n) for plan in suitable})
        if wanted.tile not in tiles:
            raise refusal("TILE", "{}x{}".format(*wanted.tile), ", ".join(f"{m}x{n}" for m, n in tiles))
        suitable = [plan for plan in suitable if (plan.block_m, plan.block_n) == wanted.tile]
    if wanted.split:
        splits = sorted({plan.split for plan in suitable})
        if wanted.split not in splits:
            raise refusal("SPLIT", wanted.split, ", ".join(map(str, splits)))
        suitable = [plan for plan in suitable if plan.split == wanted.split]
    if wanted.stages:
        # A plan that fits also fits with fewer stages.
        if wanted.stages > (most := max(plan.stages for plan in suitable)):
            raise refusal("STAGES", wanted.stages, f"1 to {most}")
        suitable = [replace(plan, stages=wanted.stages) for plan in suitable if plan.stages >= wanted.stages]
    return min(suitable, key=lambda plan: rank(plan, problem, gpu))

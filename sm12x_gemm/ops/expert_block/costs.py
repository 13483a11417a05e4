"""What the shared expert adds to the estimates of `moe`'s halves, beside the bytes that those count already."""

from ...base.gpus import Gpu
from ...core.costs import estimate
from ..matmul.cost_constants import MatmulCosts
from ..moe.plan import GateUpPlan
from .plan import BlockGateUpPlan
from .problem import BlockHalfProblem

EARLY_TRIPS = 8  # about so many are done before the routed experts load memory fully, and make each trip slow


@estimate.register
def _gate_up_us(plan: BlockGateUpPlan, problem: BlockHalfProblem, gpu: Gpu) -> float:
    """The shared expert has few blocks. With few warps each, they would still run when all others have ended."""
    late_trips = max(0, plan.shared.trips - EARLY_TRIPS) if plan.shared and problem.m > 1 else 0
    return estimate.dispatch(GateUpPlan)(plan, problem, gpu) + late_trips * MatmulCosts.of(gpu).direct_trip_us

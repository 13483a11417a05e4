"""Cards that refuse clusters, as under MPS or MIG."""

from dataclasses import replace

import pytest
import torch
from host import HostDevice

from sm12x_gemm import testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import build, clusters, planner, runtime, selection, tuned_plans
from sm12x_gemm.jit.driver import DriverError
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.ops.prenorm.problem import PrenormProblem
from sm12x_gemm.ops.topk.problem import TopkProblem

pytestmark = pytest.mark.filterwarnings("error")

GPU = GPUS["rtx-pro-6000"]
NARROW = GemmProblem(4, 64, 7168)
CLUSTERED = [NARROW, replace(NARROW, m=64), PrenormProblem(1, 24, 16384, 1), TopkProblem(1, 1 << 18)]


class Card(HostDevice):
    def __init__(self, room=8, fault=None):
        super().__init__(GPU)
        self.room, self.fault, self.probed = room, fault, []

    def active_clusters(self, function, threads, smem_bytes, cluster):
        if self.fault == "query":
            raise DriverError("cuOccupancyMaxActiveClusters failed with CUDA_ERROR_NOT_SUPPORTED")
        return int(cluster <= self.room)

    def run_apart(self, function, threads, result_bytes, smem_bytes=0, cluster=1):
        if cluster > 1:
            self.probed.append((cluster, smem_bytes > GPU.smem_bytes / 2))
            if self.fault == "launch":
                raise DriverError("cuLaunchKernelEx failed with CUDA_ERROR_INVALID_CLUSTER_SIZE")
            if self.fault == "silence":
                return bytes(result_bytes)
        return super().run_apart(function, threads, result_bytes, smem_bytes, cluster)


@pytest.fixture
def start(simulated, setenv):
    setenv(EMULATE=None)

    def start_on(card):
        runtime.runtimes[simulated] = runtime.Runtime(card)
        return runtime.runtimes[simulated]

    return start_on


def test_a_sound_card_is_probed_once_and_only_for_a_plan_with_a_cluster(start):
    held = start(card := Card())
    assert selection.best(GemmProblem(1, 24576, 1536), held).cluster == 1
    assert not card.probed
    for problem in CLUSTERED:
        assert (plan := selection.best(problem, held)) == planner.plan(problem, GPU)
        assert plan.cluster > 1
    assert card.probed == [(8, True)]


@pytest.mark.parametrize(
    ("options", "largest", "reason"),
    [
        (dict(room=3), 3, "no room for a cluster of 4 blocks.*at most 3 blocks"),
        (dict(room=1), 1, "no room for a cluster of 2 blocks.*no clusters"),
        (dict(fault="query"), 1, "CUDA_ERROR_NOT_SUPPORTED"),
        (dict(fault="launch"), 1, "CUDA_ERROR_INVALID_CLUSTER_SIZE"),
        (dict(fault="silence"), 1, "did not see each other"),
    ],
)
def test_plans_keep_within_what_the_card_can_launch(start, options, largest, reason):
    held = start(Card(**options))
    with pytest.warns(UserWarning, match=reason) as caught:
        for problem in CLUSTERED:
            loaded = selection.for_every_m(problem, held)
            assert selection.best(problem, held) in loaded
            assert max(plan.cluster for plan in loaded) <= largest
    assert (len(caught), held.max_cluster) == (1, largest)


def test_a_call_is_right_without_clusters_even_if_its_tuned_plan_has_one(start, setenv, simulated, launches, tmp_path):
    choice = tuned_plans.Choice(GPU.name, NARROW, 1, tuned_plans.plan_to_json(planner.plan(NARROW, GPU)))
    tuned_plans.FILE.update(tmp_path / "tuning.json", [choice])
    setenv(TUNING=tmp_path / "tuning.json")
    start(Card(fault="launch"))
    case = testing.dense(NARROW.m, NARROW.n, NARROW.k, simulated)
    with pytest.warns(UserWarning, match="MPS or MIG"):
        case.run()
    case.check()
    assert [plan.cluster for plan in launches] == [1]


def test_a_forced_split_that_cannot_be_launched_is_refused(start, setenv):
    setenv(SPLIT=4)
    with pytest.warns(UserWarning, match="at most 2"), pytest.raises(ValueError, match=r"SPLIT=4.*takes: 1, 2\."):
        selection.requested(NARROW, start(Card(room=2)))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_the_probe_compiles(arch):
    assert build.cubin(clusters.source(arch)).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_whole_card_takes_the_largest_clusters_even_during_a_capture(device, setenv):
    setenv()  # nothing has been probed
    held, x, graph = runtime.runtime_for(device), torch.zeros(1, device=device), torch.cuda.CUDAGraph()
    x += 1
    with torch.cuda.graph(graph):
        x += 1
        largest = held.max_cluster
        x += 1
    graph.replay()
    assert (largest, x.item()) == (8, 3)

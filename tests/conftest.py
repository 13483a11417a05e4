"""Fixtures that let one test run on a GPU where there is one, and on the simulator in host/ where there is none."""

from functools import cache

import pytest
import torch
from host import HostDevice, noting_data_ptr

from sm12x_gemm.base.environment import environment
from sm12x_gemm.base.gpus import GPUS, UnsupportedGpuError, gpu_for
from sm12x_gemm.core import runtime
from sm12x_gemm.core.plan import Target

CPU = torch.device("cpu")


@cache
def has_gpu():
    if not torch.cuda.is_available():
        return False
    try:
        gpu_for(torch.cuda.get_device_capability(0), torch.cuda.get_device_properties(0).multi_processor_count)
    except UnsupportedGpuError:
        return False
    return True


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU; skipped without one")
    config.addinivalue_line("markers", "uses_gpu: runs on the GPU where there is one; set on each test that does")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") or ("device" in item.fixturenames and "simulated" not in item.fixturenames):
            item.add_marker("uses_gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a supported GPU")


@pytest.fixture(scope="session", autouse=True)
def _cache_dir(tmp_path_factory):
    """With a GPU the user's cache is kept, so that kernels can be built beforehand."""
    with pytest.MonkeyPatch.context() as patch:
        if not has_gpu():
            patch.setenv("SM12X_GEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
            environment.cache_clear()
        yield


class Stage:
    """Where one test's kernels run."""

    def __init__(self):
        self.simulated = False
        self.twins = False

    @property
    def device(self):
        return CPU if self.simulated else torch.device("cuda", 0)

    def reset(self):
        """Makes the library forget all that it took from the environment."""
        environment.cache_clear()
        runtime.forget_calls()
        runtime.runtimes.clear()
        if self.simulated:
            runtime.runtimes[CPU] = runtime.Runtime(HostDevice(environment().emulate or GPUS["rtx-pro-6000"]))
        if self.twins:
            current = runtime.runtime_for(self.device)
            current.target = Target(current.card.arch, block_scaled=False)


@pytest.fixture
def _stage():
    yield Stage()
    Stage().reset()


@pytest.fixture
def simulated(_stage, monkeypatch):
    """The CPU, playing the card that SM12X_GEMM_EMULATE names (else rtx-pro-6000), even where there is a GPU."""
    monkeypatch.setattr(torch.Tensor, "data_ptr", noting_data_ptr)
    monkeypatch.setattr(runtime, "current_device", lambda: CPU)
    _stage.simulated = True
    _stage.reset()
    return CPU


@pytest.fixture
def device(request):
    """The GPU if there is one, else `simulated`."""
    return torch.device("cuda", 0) if has_gpu() else request.getfixturevalue("simulated")


@pytest.fixture
def setenv(_stage):
    """setenv(KERNEL="tile") sets SM12X_GEMM_KERNEL for this test. None unsets a variable."""
    with pytest.MonkeyPatch.context() as patch:

        def set_variables(**values):
            for name, value in values.items():
                if value is None:
                    patch.delenv(f"SM12X_GEMM_{name}", raising=False)
                else:
                    patch.setenv(f"SM12X_GEMM_{name}", str(value))
            _stage.reset()

        yield set_variables


@pytest.fixture
def play(_stage, device, setenv):
    """play("gb10") runs that card's plans on `device`, which it returns. twins=True does without SM12x instructions."""

    def play_card(name, twins=False):
        _stage.twins = twins
        setenv(EMULATE=name)
        return device

    return play_card


@pytest.fixture
def launches(monkeypatch):
    """A list that gets the Plan of each launch."""
    plans, make_launcher = [], runtime.Runtime.launcher

    def launcher(self, plan, *args, **kwargs):
        launch = make_launcher(self, plan, *args, **kwargs)

        def noted(*args):
            plans.append(plan)
            launch(*args)

        return noted

    monkeypatch.setattr(runtime.Runtime, "launcher", launcher)
    runtime.forget_calls()
    yield plans
    runtime.forget_calls()


@pytest.fixture
def watching(simulated):
    """`with watching(tensor) as reads`: each launch on `simulated` adds a mask of the elements that it read."""
    return lambda tensor: runtime.runtimes[simulated].device.watching(tensor)

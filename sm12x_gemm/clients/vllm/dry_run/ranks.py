"""Stands in for the first of a server's ranks, with no other process and no socket."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ... import seams
from ...seams import Seam

STATE = "vllm.distributed.parallel_state"


def _group(new_group: Callable[..., Any], ranks: list[int], **options: Any) -> Any:
    return new_group(ranks, backend="fake")


def _coordinator(construct: Callable[..., None], *arguments: Any, **options: Any) -> None:
    construct(*arguments, **options | {"use_device_communicator": False, "use_message_queue_broadcaster": False})


@contextmanager
def first_rank(parallel: Any) -> Iterator[None]:
    """vLLM makes its own groups, on torch's backend whose collectives do nothing.

    A token passes through every stage of a pipeline in turn, so this rank is given the layers of them all.
    """
    distributed, state = map(importlib.import_module, ("torch.distributed", STATE))
    store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    size = parallel.world_size_across_dp // parallel.pipeline_parallel_size
    parallel.world_size //= parallel.pipeline_parallel_size
    parallel.pipeline_parallel_size = 1
    distributed.init_process_group("fake", store=store, rank=0, world_size=size)
    try:
        with seams.hooked(
            Seam("torch.distributed:new_group", hook=_group),
            Seam(f"{STATE}:GroupCoordinator.__init__", hook=_coordinator),
        ):
            vars(state).update(_WORLD=state.init_world_group(list(range(size)), 0, "fake"), _NODE_COUNT=1)
            state.initialize_model_parallel(
                parallel.tensor_parallel_size,
                1,
                parallel.prefill_context_parallel_size,
                parallel.decode_context_parallel_size,
            )
        yield
    finally:
        state.destroy_model_parallel()
        state.destroy_distributed_environment()

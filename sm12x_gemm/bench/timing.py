"""Timing on the GPU: CUDA-graph replays, taken in turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch

Launch = Callable[[], object]

ROUNDS = 7
HOST_CALLS = 15


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def capture(launches: Sequence[Launch]) -> Launch:
    """Records the launches in a graph, and returns the function that replays it."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    # Not torch.cuda.graph, which empties the allocator's cache each time and takes longer than the timing does.
    with torch.cuda.stream(stream):
        launches[0]()  # compiles, and gives cuBLASLt its workspace for this stream
        graph.capture_begin()
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def race(replays: Sequence[Launch], rounds: int = ROUNDS) -> list[float]:
    """The median microseconds of each. They run back to back, and the order turns so that none gets a cooler GPU."""
    order = [(turn + place) % len(replays) for turn in range(rounds) for place in range(len(replays))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    for replay in replays:
        replay()  # a graph's first replay uploads it
    marks[0].record()
    for index, mark in zip(order, marks[1:], strict=True):
        replays[index]()
        mark.record()
    marks[-1].synchronize()
    samples: list[list[float]] = [[] for _ in replays]
    for index, (start, end) in zip(order, pairwise(marks), strict=True):
        samples[index].append(1e3 * start.elapsed_time(end))
    return [statistics.median(times) for times in samples]


def host_microseconds(launches: Sequence[Launch]) -> float:
    """The median time that these calls hold the calling thread. They must be too few to fill the launch queue."""
    samples = []
    for launch in launches:
        start = time.perf_counter()
        launch()
        samples.append(1e6 * (time.perf_counter() - start))
    return statistics.median(samples)

"""The constants of the GEMMs' cost model that depend on the card. costs.py has the formulas."""

from dataclasses import dataclass
from typing import ClassVar

from ...base.gpus import Gpu
from ...core.costs import Costs


@dataclass(frozen=True)
class GemmCosts(Costs):
    """The defaults were fitted to timings of 13 weight shapes on an H100, and tuning/fitting.py fits them to any card.

    A name ends in its unit, and a share is a fraction of another time. A K block is 128 bytes of an FP8 row.
    """

    retired: ClassVar[tuple[str, ...]] = ("stream_quantise_us",)

    # The stream kernel. A warp makes trips to memory, and asks for one K block of its rows in each stage of a trip.
    stream_launch_us: float = 1
    stream_cluster_us: float = 0.7  # more, where a cluster shares K
    stream_stage_us: float = 0.03  # to set up each stage
    stream_queue_us: float = 0.2  # more, where a trip has several stages
    stream_output_us: float = 5.4e-4  # to set up each of a warp's outputs, in each stage
    stream_wave_us: float = 0.69  # for each set of blocks that an SM holds at once
    stream_trip_us: float = 0.49
    stream_row_us: float = 0.0055  # more for each row of weights or tokens, in each stage of a trip
    stream_sum_us: float = 2e-4  # to add one warp's part of one output
    stream_fp4_warp_us: float = 0.03  # to start and end a warp that unpacks FP4
    stream_imbalance_share: float = 0.15  # of the memory time, if the busiest SM has twice the mean number of blocks
    stream_room_share: float = 0.07  # of the memory time, if every SM has room to spare and may get more than its share
    stream_last_wave_share: float = 0.03  # of a wave's memory time, lost as the last one drains

    # The tile kernel.
    tile_launch_us: float = 1.2
    tile_row_us: float = 0.005  # to set up each row of a tile
    tile_column_us: float = 0.005  # for each column of the last tile, whose end no load overlaps
    tile_pair_us: float = 0.52  # more, where two blocks share their loads of A
    tile_step_us: float = 0.124  # the least that a K block takes
    tile_load_us: float = 0.7  # from asking for a stage to having it, which the ring's stages overlap
    tile_strip_us: float = 0.05  # for a K block of a 16-row strip, where wgmma cannot overlap stages
    tile_strip_column_us: float = 1.2e-3  # more for each of that strip's columns
    tile_epilogue_us: float = 0.12
    tile_staged_output_us: float = 2.75e-5  # to write one output through shared memory and TMA
    tile_direct_output_us: float = 5e-5  # to write one from registers
    tile_idle_share: float = 0.23  # of the memory time, added in proportion to the SMs that are idle
    l2_bytes_per_us: float = 116e3  # from L2 to one SM

    # The tile kernel, where a cluster shares K.
    split_block_us: float = 0.13  # to start each of the cluster's blocks
    split_wait_us: float = 0.15  # more, if the next kernel has no room to start beside this one
    split_epilogue_us: float = 0.8
    split_output_us: float = 2.3e-4  # to add up one output
    split_memory_share: float = 0.1  # of the memory time, which a split hides less well

    @classmethod
    def defaults_for(cls, gpu: Gpu) -> "GemmCosts":
        # Hopper merges its SMs' requests for a line of L2, and SM12x is not known to.
        return cls(l2_bytes_per_us=60e3) if gpu.is_sm12x else cls()

"""The constants of the layers' estimate of time that depend on the card. costs.py has the formulas."""

from dataclasses import dataclass

from ...base.gpus import Gpu
from ...core.costs import Costs


@dataclass(frozen=True)
class MatmulCosts(Costs):
    """The defaults were fitted to timings on an H100, and tuning/fitting.py fits them to any card.

    A name ends in its unit, and a share is a fraction of another time. A strip is 16 rows of 128 values of a weight.
    """

    # The instructions of one warp for one strip.
    widen_fp4_us: float = 0.043
    widen_neighbours_us: float = 0.0438  # more, unless the pairs are strided
    widen_mxfp4_us: float = 0.00032  # more, for scales that are powers of two
    widen_integer_us: float = 0.035
    widen_rounded_us: float = 0.03  # more, for pairs that are neighbours and are scaled
    widen_fp8_us: float = 0.0439
    spread_fp4_us: float = 0.03  # to give each value a byte, for FP8 tokens. This one is counted, not timed
    token_mma_us: float = 0.00886  # for each eight tokens
    token_load_us: float = 0.00829  # more, which a warp's tiles share
    token_reorder_us: float = 0.0305  # more again, for strided pairs
    token_scale_us: float = 0.00164  # for each eight tokens, where scales multiply the sums

    # The kernels that load weights straight to registers.
    direct_launch_us: float = 0.198
    direct_whole_sm_us: float = 0.5  # more if a block fills its SM, so that the next kernel cannot start beside it
    direct_fill_share: float = 1.33  # of a trip's time, which the launch takes more
    direct_wave_us: float = 0.159  # for each set of blocks that an SM holds at once
    direct_sum_us: float = 0.0635  # more for each warp whose sums are added
    direct_expert_us: float = 0.426  # for each expert that a warp takes
    direct_trip_us: float = 0.397  # from asking for a trip's weights to having them
    direct_overlap_share: float = 0.622  # of that, for later trips that are asked for early
    direct_token_us: float = 0.0575  # to wait for the tokens of each 64 bytes, unless they are loaded early
    direct_alone_share: float = 3.09  # of its instructions' time, which a warp takes that has its scheduler to itself
    direct_warp_us: float = 0.000534  # of an SM, to start and end a warp
    direct_search_us: float = 0.02  # more, to look through 32 slots
    direct_line_us: float = 0.00139  # of L1, for each row of tokens in a strip
    direct_long_trip_share: float = 0.00515  # of the memory time, added for trips of over 128 bytes
    direct_zero_share: float = 0.02  # of the memory time, added for each zero point of 128 values
    direct_repeat_share: float = 0.233  # of the memory time, to read an expert again
    direct_tail_us: float = 0.15  # for each trip of a first half's last blocks, which leave other SMs idle
    direct_skew_share: float = 0.025  # of a first half's time for each trip, where rows start inside lines of memory
    direct_head_start_share: float = 0.12  # of a second half's first trip, which passes while the first half runs
    direct_batches_us: float = 0.0368  # to list the experts' slots

    # The kernels that multiply from a ring in shared memory.
    ring_launch_us: float = 1.54
    ring_fill_share: float = 0.145  # of a stage's time, which the launch takes more
    ring_load_us: float = 0.0653  # from asking for a stage to having it
    ring_wait_us: float = 0.0524  # of a warp, for each stage
    ring_scale_wait_us: float = 0.0738  # more, where scales multiply the sums
    ring_vote_us: float = 0.0808  # more, to see whether MXFP4's scales allow the quick way
    ring_stage_us: float = 0.0276  # of its scheduler, for each stage
    ring_alone_share: float = 1.14  # of its instructions' time, which a warp takes that has its scheduler to itself
    ring_mma_share: float = 1  # of the time of mma.sync at the card's rate
    ring_wgmma_share: float = 0.9  # likewise
    ring_wgmma_widen_share: float = 1.5  # of the time to widen, where wgmma takes the result
    ring_wgmma_integer_share: float = 0.12  # more, for integers
    ring_wgmma_wait_us: float = 0.065  # of a warp, for each strip
    ring_fp8_wait_us: float = 0.166  # the same with quantised tokens
    ring_crowding_share: float = 0.37  # of the instructions' time, added where few registers are spare
    ring_row_us: float = 0.000657  # to copy a row's scales for 128 values
    ring_copy_us: float = 0.0016  # to copy 256 bytes from L2, as 128 values of a token are
    ring_gather_us: float = 0.00707  # more, where producers gather them
    ring_shallow_share: float = 0.0313  # of the memory time, added for each 256 rows that an SM reads in short pieces
    ring_half_line_share: float = 0.1  # of the memory time, added where a stage has less than a line of each row
    ring_one_stage_share: float = 0.08  # of the memory time, added where a job has a single stage
    ring_narrow_share: float = 0.08  # of the memory time, added where warps share the K of 4-bit rows
    ring_large_job_share: float = 0.12  # of experts' time on the fewest rows, added where a tile has over 64 rows
    ring_first_wide_share: float = 0.05  # of a first half's time on few rows, added where an SM has many weight rows
    ring_first_tiles_share: float = 0.15  # more on Hopper, where a warp has two tiles
    ring_first_short_share: float = 0.04  # of a first half's time on many rows, added where a stage has 64 values
    ring_fp8_tile_share: float = 0.12  # of the time with wgmma and quantised tokens, added where a warp has one tile
    ring_job_us: float = 0.309  # to start and end a tile
    ring_output_us: float = 9.3e-05  # more for each of its results
    ring_sum_us: float = 7.6e-05  # for each result of each warp, where warps share K
    cut_launch_us: float = 2.53  # for the kernel that adds up parts
    cut_megabyte_us: float = 0.324  # to write and read parts

    @classmethod
    def defaults_for(cls, gpu: Gpu) -> "MatmulCosts":
        if gpu.is_sm12x:  # Hopper merges its SMs' requests for a line of L2, and SM12x is not known to.
            # Its stream kernels need more registers, which takes most of their lead over narrow tiles.
            return cls(ring_copy_us=2 * cls.ring_copy_us, ring_narrow_share=cls.ring_narrow_share / 4)
        # Hopper's rate is that of wgmma, of which mma.sync attains 607 of 770 TFLOPS.
        return cls(ring_mma_share=cls.ring_mma_share * 770 / 607) if gpu.is_hopper else cls()

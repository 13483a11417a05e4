// A ring of shared-memory slots that producer warps fill and consumer warps drain.

// One lane speaks for its warp. Racecheck cannot follow that, so its test sets this to 32.
constexpr int ARRIVING_LANES = 1;

DEVICE void arrive_as_warp(Mbarrier* bar) {
    sync_warp();
    if (lane() < ARRIVING_LANES) mbarrier_arrive(bar);
}

template <int SLOTS> struct RingBarriers {
    Mbarrier full[SLOTS], empty[SLOTS];

    // A slot is full when the lane that starts TMA has arrived, and `publishers` warps.
    DEVICE void init(int publishers, int consumers) {
        for (int slot = 0; slot < SLOTS; ++slot) {
            mbarrier_init(&full[slot], 1 + publishers * ARRIVING_LANES);
            mbarrier_init(&empty[slot], consumers * ARRIVING_LANES);
        }
        fence_proxy_async();
    }
};

// One warp's place in a ring.
template <int SLOTS> struct Ring {
    RingBarriers<SLOTS>& barriers;
    int slot = 0;
    u32 phase = 0;

    DEVICE Mbarrier* full() const { return &barriers.full[slot]; }
    DEVICE Mbarrier* empty() const { return &barriers.empty[slot]; }
    DEVICE void wait_empty() const { mbarrier_wait(empty(), phase ^ 1); }
    DEVICE void wait_full() const { mbarrier_wait(full(), phase); }

    DEVICE void advance() {
        if (++slot == SLOTS) slot = 0, phase ^= 1;
    }

    // A producer warp has written its share of the slot with ordinary stores.
    DEVICE void publish() const { arrive_as_warp(full()); }

    // A consumer warp has read the slot. Without the fence, TMA could refill it under a load still in flight.
    DEVICE void release() const {
        fence_proxy_async();
        arrive_as_warp(empty());
    }
};

// Where TMA's swizzle puts 16-byte chunk `chunk` of row `row`, in a tile whose rows are ROW_BYTES (64 or 128) long.
template <int ROW_BYTES> DEVICE int swizzled(int row, int chunk) {
    return row * ROW_BYTES + ((chunk ^ (ROW_BYTES == 128 ? row & 7 : row >> 1 & 3)) << 4);
}

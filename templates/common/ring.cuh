// A ring of shared-memory slots that producer warps fill and consumer warps drain. Every lane arrives for itself,
// which is no slower than one arriving for its warp, and is an order that racecheck can follow.

template <int SLOTS> struct RingBarriers {
    Mbarrier full[SLOTS], empty[SLOTS];

    // A slot is full when the lane that starts TMA has arrived, and `publishers` warps. It is empty when
    // `consumers` warps have, and `remote` threads of another block.
    DEVICE void init(int publishers, int consumers, int remote = 0) {
        for (int slot = 0; slot < SLOTS; ++slot) {
            mbarrier_init(&full[slot], 1 + 32 * publishers);
            mbarrier_init(&empty[slot], 32 * consumers + remote);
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
    DEVICE void publish() const { mbarrier_arrive(full()); }

    // A consumer warp has read the slot. Without the fence, TMA could refill it under a load still in flight.
    DEVICE void release() const {
        fence_proxy_async();
        mbarrier_arrive(empty());
    }
};

// Where TMA's swizzle puts 16-byte chunk `chunk` of row `row`, in a tile whose rows are ROW_BYTES (32 to 128) long.
template <int ROW_BYTES> DEVICE int swizzled(int row, int chunk) {
    return row * ROW_BYTES + ((chunk ^ (ROW_BYTES == 128 ? row & 7 : ROW_BYTES == 64 ? row >> 1 & 3 : row >> 2 & 1)) << 4);
}

// What both kernels for the second half of an expert layer on a few tokens have.

constexpr Float OUT = Float::{{ plan.out_type }};
static_assert(TOKEN_TILES == 1 && N % (16 * TILES) == 0);

struct Params {
    Weight weight;
    Routing routing;
    const u8* hidden;  // [slots, K]
    u8* out;
    i64 out_stride;  // in bytes
    int tokens;
    float output_scale;
};

// What both kernels for the second half of an expert layer on a few tokens have.
/*% include "moe/weights.cuh" %*/
/*% include "moe/routing.cuh" %*/

constexpr Float OUT = Float::{{ plan.out_type }};
constexpr int ROUTED_WARPS = {{ plan.routed_warps }};  // the others work on the shared expert
static_assert(TOKEN_TILES == 1 && N % (8 * HALVES) == 0);

/*% if plan.shared %*/
struct SharedHalf {
    shared_expert::Weight weight;
    const u8* hidden;      // [tokens, its K]
    const u32* weights;    // float32, one for each token. A negative one skips it

    DEVICE const u8* hidden_of(int token) const { return hidden + token * (2 * shared_expert::K); }
};
/*% endif %*/

struct Params {
    Weight weight;
    Routing routing;
    const u8* hidden;  // [slots, K]
    u8* out;
    i64 out_stride;  // in bytes
    int tokens;
    float output_scale;
/*% if plan.shared %*/
    SharedHalf shared;
/*% endif %*/
};

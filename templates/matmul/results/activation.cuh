// What follows a product: a gate that joins a gate row's result and its up row's, or a function of one row's result.

enum class Activation { none, silu, swigluoai, swigluoai_uninterleave, gelu, gelu_tanh, relu2 };

constexpr Activation ACTIVATION = Activation::{{ plan.activation or "none" }};
constexpr bool GATED = ACTIVATION != Activation::none && ACTIVATION != Activation::relu2;
constexpr bool INTERLEAVED = ACTIVATION == Activation::swigluoai;  // gate rows and up rows alternate

// (1 + erf(x / sqrt 2)) / 2, within 2e-7. It is formula 7.1.26 of Abramowitz and Stegun, which has no branch.
DEVICE float normal_share_below(float x) {
    const float t = rcp_approx(1.0f + 0.23164189f * (x < 0 ? -x : x));
    const float series = 0.1274148f + t * (-0.14224837f + t * (0.7107069f + t * (-0.726576f + t * 0.5307027f)));
    const float tail = t * series * exp2_approx(-0.7213475f * x * x);
    return x < 0 ? tail : 1.0f - tail;
}

// With no limit, `limit` is infinite. The comparisons let a NaN through, which a minimum would not.
DEVICE float activate(float gate, float up, float limit) {
    constexpr bool IS_OAI = INTERLEAVED || ACTIVATION == Activation::swigluoai_uninterleave;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    if constexpr (ACTIVATION == Activation::gelu) return gate * normal_share_below(gate) * up;
    // The others are the gate times a sigmoid: GELU's (1 + tanh(z)) / 2 is the sigmoid of 2 z.
    const float slope = ACTIVATION == Activation::silu ? 1.0f
                        : IS_OAI                       ? 1.702f
                                                       : 1.5957691f * (1.0f + 0.044715f * gate * gate);
    const float sigmoid = rcp_approx(1.0f + exp2_approx(-1.442695f * slope * gate));
    return gate * sigmoid * (IS_OAI ? up + 1.0f : up);
}

// A row's result where there is no gate.
DEVICE float activate(float value) {
    if constexpr (ACTIVATION == Activation::relu2) return value < 0 ? 0.0f : value * value;
    return value;
}

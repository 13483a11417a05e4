
// The scales of quantised tokens, as quantise/rows.cuh writes them. Tokens in 16 bits have none.
struct TokenScales {
    const float* scales;
    const Words<2>* fine_scales;

    // A producer thread copies those of one token.
    DEVICE void copy(StageScales& to, int place, int row, int stage) const {
        const i64 block = i64(row) * K_STAGES + stage;
        cp_async<4>(to.bytes + TOKEN_SCALES_AT + 4 * place, scales + (BY_ROW ? row : block));
        if constexpr (TOKEN_BITS == 4) cp_async<8>(to.bytes + FINE_SCALES_AT + 8 * place, fine_scales + block);
    }
};

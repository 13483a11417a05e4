// What both integer formats share. A code is widened to its value less BASE, and one addition then takes off the zero
// point. Both steps are exact, which a zero point that was folded into the scale's product would not be.

template <int BASE, int USUAL_ZERO> struct IntegerValues : UnscaledValues {
    static constexpr bool SCALES_VALUES = HAS_SCALES && !{{ plan.scales_sums }};

    template <bool QUICK> static DEVICE u32 factors(u32 top, u32 bottom) { return prmt(top, bottom, 0x5410); }

    template <bool QUICK> static DEVICE u32 scaled(u32 pair, u32 factor) {
        return SCALES_VALUES ? mul_pairs(pair, factor) : pair;
    }

    static DEVICE u32 offsets(u32 top, u32 bottom) {
        // With a byte in its lowest bits, 2^23 grows by that byte's value.
        const auto offset = [](u32 zero) {
            return 0x1p23f + BASE - as_float(0x4b000000 | (HAS_ZEROS ? zero : USUAL_ZERO));
        };
        return pack_pair<X>(offset(top), offset(bottom));
    }

    static DEVICE u32 centred(u32 pair, u32 offset) {
        return HAS_ZEROS || BASE != USUAL_ZERO ? add_pairs(pair, offset) : pair;
    }
};

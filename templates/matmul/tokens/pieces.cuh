// Rows of 16-bit tokens that a block holds in its registers, in pieces of eight elements. The including file gives
// THREADS, the type TOKEN, the length TOKEN_K of a row, and the number of PIECES that a thread has of it.

struct Rows {
    u8* start;
    i64 stride;  // in bytes

    DEVICE Words<4>* piece(int row, int column) const {
        return reinterpret_cast<Words<4>*>(start + row * stride) + u32(column) / 8;
    }
};

DEVICE int column_of_piece(int i) { return 8 * (i * THREADS + threadIdx.x); }

template <Float TYPE> DEVICE void unpack_piece(float (&eight)[8], const Words<4>& piece) {
#pragma unroll
    for (int e = 0; e < 8; ++e) eight[e] = widen<TYPE>(piece.w[e / 2] >> e % 2 * 16);
}

DEVICE Words<4> packed_piece(const float (&eight)[8]) {
    Words<4> piece;
#pragma unroll
    for (int w = 0; w < 4; ++w) piece.w[w] = pack_pair<TOKEN>(eight[2 * w], eight[2 * w + 1]);
    return piece;
}

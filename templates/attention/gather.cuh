// Copies the keys that a row's indices name into shared memory, a tile at a time and as they are stored.

struct Cache {
    const u8* pages;
    const int *indices, *lengths;  // lengths may be null
    i64 page_stride, row_stride;   // in bytes
    i64 indices_request, indices_query, lengths_stride;
    u32 slots, page_rows;
    u32 page_multiplier, page_shift;  // slot / page_rows is slot * page_multiplier >> page_shift
    int width;                        // of a row of indices; 0 if there is no such cache

    DEVICE const int* list(u32 request, u32 query) const {
        return indices + request * indices_request + query * indices_query;
    }

    DEVICE u32 page_of(u32 slot) const { return u64(slot) * page_multiplier >> page_shift; }

    // It has yet to be clamped.
    DEVICE int length(u32 request) const { return lengths ? load(lengths + request * lengths_stride) : width; }
};

// The pages of one request, in the order of its tokens.
struct alignas(16) PageList {
    const int* pages;
    u32 count;

    // The slot of the key at this position in the request, or -1 if no page of the cache holds it.
    DEVICE u32 slot(const Cache& cache, u32 position) const {
        const u32 listed = cache.page_of(position);
        const u32 page = int(position) >= 0 && listed < count ? load(pages + listed) : -1;
        return u64(page) * cache.page_rows < cache.slots ? position + (page - listed) * cache.page_rows : -1;
    }
};

// Where indices are positions in a request, this tells each row's request and each request's pages.
struct BlockTable {
    const int *pages, *requests;
    i64 pages_stride, requests_stride;
    u32 height, width;

    // A request that the table lacks has no pages.
    DEVICE PageList list(u32 request) const {
        return {pages + min(request, height - 1) * pages_stride, request < height ? width : 0};
    }
};

// Rows are an odd number of 16-byte chunks apart, which spreads both products' reads over the banks.
constexpr int ROW_BYTES = KEY_BYTES / 16 % 2 ? KEY_BYTES : KEY_BYTES + 16;

// All zeros for a key that does not count, since 0 times NaN would be NaN.
struct alignas(16) Tile { u8 keys[KEYS][ROW_BYTES]; };

// A row's two lists of indices. Its tiles are numbered through the first and on through the second.
struct Lists {
    const int *first, *second;
    int first_length, second_length;

    DEVICE int first_tiles() const { return ceil_div<u32>(first_length, KEYS); }
    DEVICE int tiles() const { return first_tiles() + ceil_div<u32>(second_length, KEYS); }

    // Where the index of this lane's key in a tile is, if it lies within the length. A null pointer would do as well,
    // but NVRTC 13 for Hopper may test a pair of registers before the zeros that it chose have arrived in them.
    struct Place { const int* index; bool exists; };

    DEVICE Place place(int tile) const {
        const bool in_first = tile < first_tiles();
        const int position = (in_first ? tile : tile - first_tiles()) * KEYS + lane();
        return {(in_first ? first : second) + position, position < (in_first ? first_length : second_length)};
    }

    DEVICE u32 look_up(int tile) const {
        const Place at = place(tile);
        return at.exists ? load(at.index) : -1;
    }

    // The same, as one of the copies that are in flight.
    DEVICE void look_up_ahead(u32& to, int tile) const {
        if (const Place at = place(tile); at.exists) cp_async<4>(&to, at.index);
        else to = -1;
    }
};

// Where a tile's keys are. The address is 0 for one that does not count.
struct alignas(16) Sources {
    u64 keys[KEYS];
    u64 scales[LAYOUT == Layout::v4 ? KEYS : 1];
    u32 counting;  // a bit for each key

    // A warp fills them in, from an index in each lane.
    DEVICE void locate(const Cache& cache, u32 index) {
        const bool counts = index < cache.slots;  // a negative index is a large one here
        const u32 page = cache.page_of(index), row = index - page * cache.page_rows;
        const u64 start = reinterpret_cast<u64>(cache.pages) + u64(page) * cache.page_stride;
        const u32 votes = ballot(counts);
        const u64 mask = -u64(votes >> lane() & 1);  // rather than a choice of zeros, for the reason at Lists::Place
        keys[lane()] = (start + u64(row) * cache.row_stride) & mask;
        if constexpr (LAYOUT == Layout::v4)
            scales[lane()] = (start + u64(cache.page_rows) * KEY_BYTES + 8ull * row) & mask;
        if (lane() == 0) counting = votes;
    }
};

// The whole block starts a tile's copies. Eight lanes share a key, and step along aligned lines of memory, so that at
// most one sector of a key is fetched twice.
DEVICE void copy_tile(Tile& tile, const Sources& sources) {
    constexpr int LANES = 8, LINE = LANES * PIECE_BYTES, AT_ONCE = THREADS / LANES, EACH = KEYS / AT_ONCE;
    constexpr int WHOLE_LINES = KEY_BYTES / LINE;
    const int in_line = threadIdx.x % LANES * PIECE_BYTES, first_key = threadIdx.x / LANES;
    u64 from[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) from[i] = sources.keys[first_key + i * AT_ONCE];
    if constexpr (LAYOUT == Layout::v4)
        if (const u64 scales = sources.scales[lane()]; threadIdx.x < KEYS)
            cp_async<8>(tile.keys[lane()] + KEY_BYTES, reinterpret_cast<const u8*>(scales), scales);
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const int in_key = in_line - int(from[i] % LINE);
        u8* own_place = tile.keys[0] + ((first_key + i * AT_ONCE) * ROW_BYTES + in_key);
        const u8* own_source = reinterpret_cast<const u8*>(from[i] / LINE * LINE | in_line);
        const auto copy = [&](int step) { cp_async<PIECE_BYTES>(own_place + step, own_source + step, from[i]); };
        // A lane whose piece of the first line lies before the key copies one from the key's end instead.
        const int wrapped = in_key < 0;
        if (KEY_BYTES % LINE && in_key + wrapped * LINE < KEY_BYTES % LINE) copy((WHOLE_LINES + wrapped) * LINE);
        copy(wrapped * WHOLE_LINES * LINE);
#pragma unroll
        for (int line = 1; line < WHOLE_LINES; ++line) copy(line * LINE);
    }
}

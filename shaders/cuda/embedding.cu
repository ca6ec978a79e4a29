// Looking up rows of a table, and adding to them. The table may be a window of a larger one.

struct Lookup {
    const u32* ids;
    // A row has `packs` packs of `lanes` elements.
    i64 rows, entries, packs;
    u32 first_id, lanes;
};

// The row of the table that an id names, or a negative number.
INLINE i64 entry_of(const Lookup& lookup, i64 row) {
    i64 entry = (i64)lookup.ids[row] - lookup.first_id;
    return entry < lookup.entries ? entry : -1;
}

template <int N> INLINE void gather_at(const Lookup& lookup, i64 i, Array table, Array out) {
    i64 row = i, pack = split(row, lookup.packs), entry = entry_of(lookup, row);
    store_pack(out, i * N, entry < 0 ? splat<N>(0.0f) : load_pack<N>(table, (entry * lookup.packs + pack) * N));
}

extern "C" __global__ void gather_rows(Lookup lookup, Array table, Array out) {
    EACH_ITEM(i, lookup.rows * lookup.packs) BY_LANES(lookup.lanes, gather_at, lookup, i, table, out);
}

// Chains the rows that have one id, so that one thread can add them in order, with no atomics. Both
// outputs start as zeros, and a chain ends at a `next` of 0.
extern "C" __global__ void link_rows(Lookup lookup, u32* next, u32* follows) {
    const int STRIDE = 16;
    EACH_ITEM(row, lookup.rows) {
        if (entry_of(lookup, row) < 0) continue;
        u32 id = lookup.ids[row], found = 0;
        for (i64 first = row + 1; first < lookup.rows && found == 0; first += STRIDE) {
            // No load waits for another.
            UNROLL for (int step = STRIDE - 1; step >= 0; step--) {
                i64 other = min(first + step, lookup.rows - 1);
                if (lookup.ids[other] == id) found = (u32)other;
            }
        }
        if (found != 0) {
            next[row] = found;
            follows[found] = 1;
        }
    }
}

template <int N>
INLINE void scatter_at(const Lookup& lookup, i64 i, const u32* next, const u32* follows, Array terms, Array table) {
    i64 row = i, pack = split(row, lookup.packs), entry = entry_of(lookup, row);
    if (entry < 0 || follows[row]) return;
    Pack<N> total = load_pack<N>(table, (entry * lookup.packs + pack) * N);
    do {
        i64 at = (row * lookup.packs + pack) * N;
        row = next[row];
        Pack<N> term = load_pack<N>(terms, at);
        EACH_LANE(lane) total[lane] += term[lane];
    } while (row != 0);
    store_pack(table, (entry * lookup.packs + pack) * N, total);
}

extern "C" __global__ void scatter_add_rows(
    Lookup lookup, const u32* next, const u32* follows, Array terms, Array table) {
    EACH_ITEM(i, lookup.rows * lookup.packs) BY_LANES(lookup.lanes, scatter_at, lookup, i, next, follows, terms, table);
}

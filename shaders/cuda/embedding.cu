// Looking up rows of a table, and adding to them. The table may be a window of a larger one.

struct Lookup {
    const u32* ids;
    // A row has `packs` packs of `lanes` elements.
    i64 rows, entries, packs;
    u32 first_id, lanes;
};

// The row of the table that an id names, or a negative number.
INLINE i64 entry_of(const Lookup& lookup, u32 id) {
    i64 entry = (i64)id - lookup.first_id;
    return entry < lookup.entries ? entry : -1;
}

template <int N> INLINE void gather_at(const Lookup& lookup, i64 i, Array table, Array out) {
    i64 row = i, pack = split(row, lookup.packs), entry = entry_of(lookup, lookup.ids[row]);
    store_pack(out, i * N, entry < 0 ? splat<N>(0.0f) : load_pack<N>(table, (entry * lookup.packs + pack) * N));
}

extern "C" __global__ void gather_rows(Lookup lookup, Array table, Array out) {
    EACH_ITEM(i, lookup.rows * lookup.packs) BY_LANES(lookup.lanes, gather_at, lookup, i, table, out);
}

// Adding takes no atomics: the rows are sorted by id, and those of each id are summed as a tree.

// A row's id and then its number, so no two are equal. Before the first merge there are no `keys`.
INLINE u64 key_at(const u32* ids, const u64* keys, i64 place) {
    return keys ? keys[place] : (u64)ids[place] << 32 | (u64)place;
}

// The first place of the sorted run from `low` to `high` whose key is not below `key`.
INLINE i64 search(const u32* ids, const u64* keys, i64 low, i64 high, u64 key) {
    while (low < high) {
        i64 middle = (low + high) / 2;
        if (key_at(ids, keys, middle) < key) low = middle + 1; else high = middle;
    }
    return low;
}

// Merges sorted runs of `run` keys into runs of `merged_run`. A key's place is the count of smaller ones.
extern "C" __global__ void merge_keys(Lookup lookup, const u64* keys, u64* merged, i64 run, i64 merged_run) {
    EACH_ITEM(i, lookup.rows) {
        u64 key = key_at(lookup.ids, keys, i);
        i64 first = i / merged_run * merged_run, end = min(first + merged_run, lookup.rows), place = first;
        for (i64 low = first; low < end; low += run) {
            place += search(lookup.ids, keys, low, min(low + run, end), key) - low;
        }
        merged[place] = key;
    }
}

// A sorted row among those that have its id.
struct Repeat {
    u32 index, count;
};

extern "C" __global__ void count_repeats(i64 rows, const u64* keys, Repeat* repeats) {
    EACH_ITEM(i, rows) {
        // No row has the largest number, since there are fewer than 2^32.
        u64 least = keys[i] >> 32 << 32, beyond = least | 0xffffffffu;
        i64 first = search(nullptr, keys, 0, i, least), end = search(nullptr, keys, i + 1, rows, beyond);
        repeats[i] = {(u32)(i - first), (u32)(end - first)};
    }
}

// The children of a node of the tree.
#define FAN 32

// Which row of the partial sums holds the node that starts at sorted row `place`. Only an id with more
// than `FAN` rows has any, so `FAN` places in a row hold at most one first node and one later node.
INLINE i64 slot_of(i64 place, i64 index) { return place / FAN * 2 + (index == 0); }

struct Tree {
    const u64* keys;
    const Repeat* repeats;
    float* partials;
    // The rows under each child at this level, which is a power of `FAN`.
    i64 span;
};

template <int N> INLINE void add_children(const Lookup& lookup, const Tree& tree, i64 i, Array terms, Array table) {
    i64 place = i, column = split(place, lookup.packs) * N, width = lookup.packs * N;
    i64 index = tree.repeats[place].index, count = tree.repeats[place].count, span = tree.span;
    bool starts_node = (index & (span * FAN - 1)) == 0, is_root = count <= span * FAN;
    if (!starts_node || (span > 1 && count <= span)) return;
    i64 entry = entry_of(lookup, (u32)(tree.keys[place] >> 32));
    if (entry < 0) return;

    Array partials = {tree.partials, F32};
    Pack<N> total = is_root ? load_pack<N>(table, entry * width + column) : splat<N>(0.0f);
    for (i64 step = 0; step < min(span * FAN, count - index); step += span) {
        i64 row = span == 1 ? (i64)(u32)tree.keys[place + step] : slot_of(place + step, index + step);
        Pack<N> term = load_pack<N>(span == 1 ? terms : partials, row * width + column);
        EACH_LANE(lane) total[lane] += term[lane];
    }
    // A node takes its first child's slot, which no other thread reads.
    store_pack(is_root ? table : partials, (is_root ? entry : slot_of(place, index)) * width + column, total);
}

// One level of every id's tree. A root is added to the table.
extern "C" __global__ void scatter_add_rows(Lookup lookup, Tree tree, Array terms, Array table) {
    EACH_ITEM(i, lookup.rows * lookup.packs) BY_LANES(lookup.lanes, add_children, lookup, tree, i, terms, table);
}

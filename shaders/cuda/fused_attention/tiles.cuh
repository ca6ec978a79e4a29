// Tiles of bf16 rows in shared memory, and their products on tensor cores.
//
// A block keeps BLOCK_ROWS rows resident, of which each warp has WARP_ROWS. Tiles of COLUMNS rows of
// other operands stream past them. The host defines WIDTH, WARP_ROWS, COLUMNS and ROWS_IN_REGISTERS.

constexpr int THREADS = 128, BLOCK_ROWS = THREADS / 32 * WARP_ROWS;
// A chunk is 16 bytes. Rows lie an odd count of chunks apart, so 8 of them fall on different banks.
constexpr int CHUNKS = WIDTH / 8, PITCH = CHUNKS + 1;
// An mma takes a slab of 16 rows. Each lane holds sums of two of them.
constexpr int SLABS = WARP_ROWS / 16, LANE_ROWS = 2 * SLABS;

extern __shared__ uint4 shared_tiles[];

#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

INLINE int lane_index() { return threadIdx.x % 32; }

// The warp's first row in the block. The shuffle shows the compiler that its lanes branch together.
INLINE int first_warp_row() { return __shfl_sync(0xffffffffu, (int)(threadIdx.x / 32), 0) * WARP_ROWS; }

// One head's rows of an operand in global memory. The pitch counts chunks.
struct Rows {
    uint4* start;
    int pitch, count;

    INLINE uint4* operator[](int row) const { return start + (i64)row * pitch; }
};

// How many neighbouring lanes move one row.
constexpr int LANES_PER_ROW = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;

// The block starts to copy COUNT rows from `first` on. Those past the end become zeros.
template <int COUNT> INLINE void fetch_rows(uint4* tile, const Rows& rows, int first) {
    constexpr int AT_ONCE = THREADS / LANES_PER_ROW;
    const int chunk = threadIdx.x % LANES_PER_ROW;
    EACH(sweep, (COUNT + AT_ONCE - 1) / AT_ONCE) {
        const int row = sweep * AT_ONCE + threadIdx.x / LANES_PER_ROW;
        if (COUNT % AT_ONCE != 0 && row >= COUNT) continue;
        const uint4* from = rows[min(first + row, rows.count - 1)] + chunk;
        uint4* to = tile + row * PITCH + chunk;
        EACH(step, CHUNKS / LANES_PER_ROW) {
            start_copy(to + step * LANES_PER_ROW, from + step * LANES_PER_ROW, first + row < rows.count);
        }
    }
}

// Pairs of tiles that pass through shared memory. One pair is read while the next arrives.
struct TileStream {
    static constexpr int TILE = COLUMNS * PITCH;
    uint4* memory;
    int stage;

    INLINE const uint4* current(int operand) const { return memory + (2 * stage + operand) * TILE; }
    INLINE uint4* arriving(int operand) const { return memory + (2 * (stage ^ 1) + operand) * TILE; }

    INLINE void fetch(const Rows& left, const Rows& right, int first) const {
        fetch_rows<COLUMNS>(arriving(0), left, first);
        fetch_rows<COLUMNS>(arriving(1), right, first);
    }

    // After it, all that the block has fetched may be read, and no warp reads the old pair.
    INLINE void advance() {
        wait_for_copies();
        __syncthreads();
        stage ^= 1;
    }
};

// A warp's matrix of WARP_ROWS x COUNT floats, spread over its lanes as mma lays them out. A lane
// holds element (i, j) for i < LANE_ROWS and j < COUNT / 4, which is at `row_of(i)`, `column_of(j)`.
template <int COUNT> struct Sums {
    float fragments[SLABS][COUNT / 8][4] = {};

    INLINE float& operator()(int i, int j) { return fragments[i / 2][j / 2][i % 2 * 2 + j % 2]; }
};

INLINE int row_of(int i) { return 8 * i + lane_index() / 4; }
INLINE int column_of(int j) { return j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }

// The four lanes that share a row combine their values.
INLINE float row_sum(float x) {
    x += __shfl_xor_sync(0xffffffffu, x, 1);
    return x + __shfl_xor_sync(0xffffffffu, x, 2);
}

INLINE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 1));
    return fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 2));
}

// A warp's resident rows, as the left factor of products.
struct WarpRows {
    const uint4* own_row;
    u32 kept[ROWS_IN_REGISTERS ? SLABS : 1][WIDTH / 16][4];

    INLINE explicit WarpRows(const uint4* rows) : own_row(rows + lane_index() % 16 * PITCH + lane_index() / 16) {
        if constexpr (ROWS_IN_REGISTERS) {
            EACH(slab, SLABS) EACH(step, WIDTH / 16) load_matrices(kept[slab][step], place(slab, step));
        }
    }

    INLINE const uint4* place(int slab, int step) const { return own_row + 16 * slab * PITCH + 2 * step; }

    // Columns 16 * step to 16 * step + 15 of a slab.
    INLINE void read(u32 (&fragment)[4], int slab, int step) const {
        if constexpr (ROWS_IN_REGISTERS) {
            EACH(index, 4) fragment[index] = kept[slab][step][index];
        } else {
            load_matrices(fragment, place(slab, step));
        }
    }
};

// The dot product of each of the warp's `rows` with each row of `tile`.
INLINE Sums<COLUMNS> dot_products(const WarpRows& rows, const uint4* tile) {
    const int lane = lane_index();
    const uint4* own_row = tile + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2;
    Sums<COLUMNS> dots;
    EACH(step, WIDTH / 16) {
        u32 left[SLABS][4], right[4];
        EACH(slab, SLABS) rows.read(left[slab], slab, step);
        EACH(part, COLUMNS / 16) {
            load_matrices(right, own_row + 16 * part * PITCH + 2 * step);
            EACH(slab, SLABS) {
                mma(dots.fragments[slab][2 * part], left[slab], right[0], right[1]);
                mma(dots.fragments[slab][2 * part + 1], left[slab], right[2], right[3]);
            }
        }
    }
    return dots;
}

// Adds to each row of `sums` the rows of `tile`, each times its factor, which is rounded to bf16.
INLINE void add_products(Sums<WIDTH>& sums, Sums<COLUMNS>& factors, const uint4* tile) {
    const uint4* own_row = tile + lane_index() % 16 * PITCH + lane_index() / 16;
    EACH(step, COLUMNS / 16) {
        u32 left[SLABS][4], right[4];
        EACH(slab, SLABS) EACH(index, 4) {
            const int i = 2 * slab + index % 2, j = 4 * step + index / 2 * 2;
            left[slab][index] = pack_bf16(factors(i, j), factors(i, j + 1));
        }
        EACH(part, WIDTH / 16) {
            load_transposed_matrices(right, own_row + 16 * step * PITCH + 2 * part);
            EACH(slab, SLABS) {
                mma(sums.fragments[slab][2 * part], left[slab], right[0], right[1]);
                mma(sums.fragments[slab][2 * part + 1], left[slab], right[2], right[3]);
            }
        }
    }
}

INLINE void scale_row(Sums<WIDTH>& sums, int i, float factor) { EACH(j, WIDTH / 4) sums(i, j) *= factor; }

// Rounds `sums` into the rows of `out` from `first` on. They pass through `staging`, resident rows of
// this warp that it has finished with, so that each lane stores whole chunks.
INLINE void store_rows(const Rows& out, int first, Sums<WIDTH>& sums, uint4* staging) {
    const int lane = lane_index();
    EACH(i, LANE_ROWS) EACH(chunk, CHUNKS) {
        u32* pairs = (u32*)(staging + row_of(i) * PITCH + chunk);
        pairs[lane % 4] = pack_bf16(sums(i, 2 * chunk), sums(i, 2 * chunk + 1));
    }
    __syncwarp();
    constexpr int AT_ONCE = 32 / LANES_PER_ROW;
    EACH(sweep, WARP_ROWS / AT_ONCE) EACH(step, CHUNKS / LANES_PER_ROW) {
        const int row = sweep * AT_ONCE + lane / LANES_PER_ROW;
        const int chunk = step * LANES_PER_ROW + lane % LANES_PER_ROW;
        if (first + row < out.count) out[first + row][chunk] = staging[row * PITCH + chunk];
    }
    __syncwarp();
}

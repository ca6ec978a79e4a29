// RMS norm and layer norm on rows of whole packs of bf16. A team holds its row in registers, so it
// reads each operand once, with all loads in flight together. `norm.cu` takes every other case.

// The packs of a row that one thread holds, and the threads of the largest team.
#define HELD 2
#define LARGEST_TEAM 512

// As in `norm.cu`, since the host sends both the same.
struct Norm {
    i64 rows, width;
    float eps;
    u32 centered, lanes;
};

// A thread's elements of a row. Those past the row's end are 0.
struct Share {
    Pack<WIDE> packs[HELD];
    INLINE float& operator[](int i) { return packs[i / WIDE][i % WIDE]; }
};

#define EACH_HELD(i) UNROLL for (int i = 0; i < HELD * WIDE; i++)

INLINE u32 column_of(int pack) { return (threadIdx.x + pack * blockDim.x) * WIDE; }
INLINE bool is_in_row(const Norm& norm, int pack) { return column_of(pack) < (u32)norm.width; }

// A share as it is in memory. A kernel loads all that it needs before it widens any, which waits.
struct Bits {
    uint4 packs[HELD];
};

// All zeros if `matrix` is null.
INLINE Bits load_bits(const Norm& norm, const u16* matrix, i64 row) {
    Bits bits;
    UNROLL for (int pack = 0; pack < HELD; pack++) {
        bits.packs[pack] = make_uint4(0, 0, 0, 0);
        if (matrix && is_in_row(norm, pack)) {
            bits.packs[pack] = *(const uint4*)(matrix + row * norm.width + column_of(pack));
        }
    }
    return bits;
}

INLINE Share widen(const Bits& bits) {
    Share share;
    UNROLL for (int pack = 0; pack < HELD; pack++) {
        uint4 words = bits.packs[pack];
        share.packs[pack] = {{from_bf16(words.x), high_bf16(words.x), from_bf16(words.y), high_bf16(words.y),
                              from_bf16(words.z), high_bf16(words.z), from_bf16(words.w), high_bf16(words.w)}};
    }
    return share;
}

INLINE void store_share(const Norm& norm, Array matrix, i64 row, const Share& share) {
    UNROLL for (int pack = 0; pack < HELD; pack++) {
        if (is_in_row(norm, pack)) store_pack(matrix, row * norm.width + column_of(pack), share.packs[pack]);
    }
}

INLINE float team_mean(const Norm& norm, float sum) { return team_reduce(SUM, sum) / (float)norm.width; }

// Normalises `x`, and returns the factor that did.
INLINE float normalize(const Norm& norm, Share& x) {
    if (norm.centered) {
        float sum = 0.0f;
        EACH_HELD(i) sum += x[i];
        float mean = team_mean(norm, sum);
        EACH_HELD(i) x[i] -= is_in_row(norm, i / WIDE) ? mean : 0.0f;
    }
    float squares = 0.0f;
    EACH_HELD(i) squares += x[i] * x[i];
    float scale = 1.0f / sqrtf(team_mean(norm, squares) + norm.eps);
    EACH_HELD(i) x[i] *= scale;
    return scale;
}

// With a `term`, it writes `x + term` to `sum`, and normalises that as it was rounded.
extern "C" __global__ void __launch_bounds__(LARGEST_TEAM) norm_bf16(
    Norm norm, const u16* x, const u16* term, u16* sum, const u16* weight, const u16* bias, u16* out) {
    EACH_ROW(row, norm.rows) {
        Bits x_bits = load_bits(norm, x, row), term_bits = load_bits(norm, term, row);
        Share values = widen(x_bits);
        if (term) {
            Share added = widen(term_bits);
            EACH_HELD(i) values[i] = high_bf16(pack_bf16(0.0f, values[i] + added[i]));
            store_share(norm, {sum, BF16}, row, values);
        }
        normalize(norm, values);
        Share factor = widen(load_bits(norm, weight, 0)), shift = widen(load_bits(norm, bias, 0));
        EACH_HELD(i) values[i] = values[i] * factor[i] + shift[i];
        store_share(norm, {out, BF16}, row, values);
    }
}

// Each team also writes a row of `partials`: the weight's gradient from the rows that it took.
extern "C" __global__ void __launch_bounds__(LARGEST_TEAM) norm_backward_bf16(
    Norm norm, const u16* x, const u16* weight, const u16* dy, u16* dx, float* partials, bool accumulate) {
    Share dweight;
    EACH_HELD(i) dweight[i] = 0.0f;
    EACH_ROW(row, norm.rows) {
        Bits x_bits = load_bits(norm, x, row), dy_bits = load_bits(norm, dy, row);
        Bits dx_bits = load_bits(norm, accumulate ? dx : nullptr, row);
        Share unit = widen(x_bits);
        float scale = normalize(norm, unit), projection = 0.0f, sum = 0.0f;
        Share gradient = widen(dy_bits), factor = widen(load_bits(norm, weight, 0));
        EACH_HELD(i) {
            dweight[i] += gradient[i] * unit[i];
            gradient[i] *= factor[i];
            projection += gradient[i] * unit[i];
            sum += gradient[i];
        }
        float along_row = team_mean(norm, projection), along_ones = norm.centered ? team_mean(norm, sum) : 0.0f;
        Share total = widen(dx_bits);
        EACH_HELD(i) total[i] += scale * (gradient[i] - along_ones - unit[i] * along_row);
        store_share(norm, {dx, BF16}, row, total);
    }
    store_share(norm, {partials, F32}, (i64)blockIdx.x * blockDim.y + threadIdx.y, dweight);
}

// Sums `[rows, width]` to `[width]`. A block takes 32 columns, and shares their rows among its warps.
extern "C" __global__ void __launch_bounds__(1024) sum_partials(const float* partials, i64 rows, i64 width, Array out) {
    __shared__ float of_warp[32][32];
    i64 column = (i64)blockIdx.x * 32 + threadIdx.x;
    float total = 0.0f;
    for (i64 first = threadIdx.y * WIDE; first < rows && column < width; first += blockDim.y * WIDE) {
        float terms[WIDE];
        UNROLL for (int i = 0; i < WIDE; i++) {
            terms[i] = first + i < rows ? partials[(first + i) * width + column] : 0.0f;
        }
        UNROLL for (int i = 0; i < WIDE; i++) total += terms[i];
    }
    of_warp[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (column >= width || threadIdx.y > 0) return;
    for (u32 warp = 1; warp < blockDim.y; warp++) total += of_warp[warp][threadIdx.x];
    store(out, column, total);
}

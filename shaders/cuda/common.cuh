// What every file of kernels may use. The host puts it before each, so there is no #include.

typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __uint_as_float(0x7f800000u)

// Elements

enum { F32, BF16, U32 };

// The first element of an operand. `data` is null for one that is absent.
struct Array {
    void* data;
    u32 dtype;
};

// The array that starts `count` elements on.
INLINE Array skip(Array array, i64 count) {
    array.data = (char*)array.data + count * (array.dtype == BF16 ? 2 : 4);
    return array;
}

INLINE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }

// To the nearest, ties to even. Rounding a NaN's bits could give an infinity or a zero.
INLINE u32 to_bf16(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

INLINE float load(Array array, i64 i) {
    if (array.dtype == BF16) return from_bf16(((const u16*)array.data)[i]);
    u32 bits = ((const u32*)array.data)[i];
    return array.dtype == U32 ? (float)bits : __uint_as_float(bits);
}

INLINE void store(Array array, i64 i, float x) {
    if (array.dtype == BF16) {
        ((u16*)array.data)[i] = (u16)to_bf16(x);
    } else {
        ((u32*)array.data)[i] = array.dtype == U32 ? (u32)x : __float_as_uint(x);
    }
}

INLINE u32 pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    // The instruction's first source goes to the upper half.
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_bf16(low) | to_bf16(high) << 16;
#endif
}

INLINE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

// Floats `i` to `i + 3`, whose address is a multiple of their size.
INLINE float4 load4(Array array, i64 i) {
    if (array.dtype != BF16) return *(const float4*)((const float*)array.data + i);
    uint2 bits = *(const uint2*)((const u16*)array.data + i);
    return make_float4(from_bf16(bits.x), high_bf16(bits.x), from_bf16(bits.y), high_bf16(bits.y));
}

INLINE void store4(Array array, i64 i, float4 x) {
    if (array.dtype == BF16) {
        *(uint2*)((u16*)array.data + i) = make_uint2(pack_bf16(x.x, x.y), pack_bf16(x.z, x.w));
    } else {
        *(float4*)((float*)array.data + i) = x;
    }
}

// The elements that a thread takes at once where the host found them aligned: 16 bytes of bf16.
#define WIDE 8

// `N` consecutive elements, in registers. `N` is 1, or `WIDE` for floats at a multiple of 16 bytes.
template <int N> struct Pack {
    float at[N];
    INLINE float& operator[](int lane) { return at[lane]; }
};

#define EACH_LANE(lane) UNROLL for (int lane = 0; lane < N; lane++)

template <int N> INLINE Pack<N> splat(float x) {
    Pack<N> pack;
    EACH_LANE(lane) pack[lane] = x;
    return pack;
}

template <int N> INLINE Pack<N> load_pack(Array array, i64 i) { return splat<N>(load(array, i)); }

template <> INLINE Pack<WIDE> load_pack<WIDE>(Array array, i64 i) {
    if (array.dtype == BF16) {
        uint4 bits = *(const uint4*)((const u16*)array.data + i);
        return {{from_bf16(bits.x), high_bf16(bits.x), from_bf16(bits.y), high_bf16(bits.y),
                 from_bf16(bits.z), high_bf16(bits.z), from_bf16(bits.w), high_bf16(bits.w)}};
    }
    const float4* first = (const float4*)((const float*)array.data + i);
    float4 low = first[0], high = first[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

INLINE void store_pack(Array array, i64 i, Pack<1> x) { store(array, i, x[0]); }

INLINE void store_pack(Array array, i64 i, Pack<WIDE> x) {
    if (array.dtype == BF16) {
        *(uint4*)((u16*)array.data + i) = make_uint4(
            pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7]));
    } else {
        float4* first = (float4*)((float*)array.data + i);
        first[0] = make_float4(x[0], x[1], x[2], x[3]);
        first[1] = make_float4(x[4], x[5], x[6], x[7]);
    }
}

// Threads

// Shares `0 <= i < count` among the threads of a `Grid::items`.
#define EACH_ITEM(i, count) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)

// Shares `0 <= row < count` among the teams of a `Grid::rows`. A team is the threads of a block that
// have one `threadIdx.y`: a warp, or else the whole block.
#define EACH_ROW(row, count) \
    for (i64 row = (i64)blockIdx.x * blockDim.y + threadIdx.y; row < (count); row += (i64)gridDim.x * blockDim.y)

// Shares a row among its team, `N` elements at a time.
#define EACH_COLUMN(column, width) \
    for (i64 column = threadIdx.x * N; column < (width); column += blockDim.x * N)

// Divides `whole` by `size`, and returns the remainder. A GPU divides 64 bits several times slower.
INLINE i64 split(i64& whole, i64 size) {
    i64 quotient = ((whole | size) >> 32) == 0 ? (i64)((u32)whole / (u32)size) : whole / size;
    i64 remainder = whole - quotient * size;
    whole = quotient;
    return remainder;
}

// Reductions. They combine in a fixed order, give every thread the result, and pass NaN on.

enum { SUM, MAX, MIN };

INLINE float identity(u32 op) { return op == SUM ? 0.0f : op == MAX ? -INF : INF; }

INLINE float combine(u32 op, float a, float b) {
    if (op == SUM) return a + b;
    return a != a || (op == MAX ? a > b : a < b) ? a : b;
}

// The whole warp calls it.
INLINE float warp_reduce(u32 op, float x) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        x = combine(op, x, __shfl_xor_sync(0xffffffffu, x, distance));
    }
    return x;
}

// The whole team calls it. In a block of one dimension, that is the block, of whole warps.
INLINE float team_reduce(u32 op, float x) {
    __shared__ float of_warp[32];
    x = warp_reduce(op, x);
    if (blockDim.x == 32) return x;
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warp[0];
    for (u32 warp = 1; warp < blockDim.x / 32; warp++) x = combine(op, x, of_warp[warp]);
    __syncthreads();
    return x;
}

// The mask of dropout, as `DropoutMask::keeps` defines it

struct Mask {
    u32 key[2];
    u32 threshold;
    float scale;
    u32 first_sample, first_column, row_pitch;
};

INLINE u32 mix_bits(u32 bits) {
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16);
}

INLINE bool keeps(const Mask& mask, u32 sample, u32 row, u32 column) {
    u32 of_sample = mix_bits(mask.key[0] ^ mix_bits(mask.first_sample + sample));
    u32 place = row * mask.row_pitch + mask.first_column + column;
    return mix_bits(of_sample ^ mix_bits(place + mask.key[1])) >= mask.threshold;
}

// Strided operands of one shape. Dimensions are listed from the innermost.

#define RANK 4

struct Shape {
    // The first counts packs of `lanes` elements, and so does `count`.
    i64 sizes[RANK];
    i64 count;
    u32 rank, lanes;
};

struct Strided {
    Array array;
    i64 strides[RANK];
};

struct Place {
    i64 at[RANK];
};

INLINE Place place_of(const Shape& shape, i64 i) {
    Place place = {{0, 0, 0, 0}};
    place.at[0] = (shape.rank > 1 ? split(i, shape.sizes[0]) : i) * shape.lanes;
    if (shape.rank > 1) place.at[1] = shape.rank > 2 ? split(i, shape.sizes[1]) : i;
    if (shape.rank > 2) place.at[2] = split(i, shape.sizes[2]);
    if (shape.rank > 2) place.at[3] = i;
    return place;
}

INLINE i64 offset_of(const Strided& x, const Place& place) {
    i64 offset = 0;
    UNROLL for (int dim = 0; dim < RANK; dim++) offset += place.at[dim] * x.strides[dim];
    return offset;
}

template <int N> INLINE Pack<N> get(const Strided& x, const Place& place) {
    i64 i = offset_of(x, place);
    return N > 1 && x.strides[0] == 0 ? splat<N>(load(x.array, i)) : load_pack<N>(x.array, i);
}

template <int N> INLINE void put(const Strided& out, const Place& place, Pack<N> x) {
    store_pack(out.array, offset_of(out, place), x);
}

// Calls the form of a template that takes `lanes` elements at a time.
#define BY_LANES(lanes, function, ...) \
    ((lanes) == WIDE ? function<WIDE>(__VA_ARGS__) : function<1>(__VA_ARGS__))

// Calls a template with each place of a shape, and further arguments.
#define EACH_PLACE(shape, function, ...) \
    EACH_ITEM(i, shape.count) BY_LANES(shape.lanes, function, place_of(shape, i), __VA_ARGS__)

// Lists of tensors, cut into chunks so that one launch serves them all, with a block for each chunk

struct Entry {
    Array arrays[4];
    i64 count, first_chunk;
    // How many of its elements may be taken `WIDE` at a time.
    i64 wide_count;
};

struct List {
    const Entry* entries;
    i64 count, chunk;
};

// A block's elements: those from `start` to `middle` go `WIDE` at a time, and the rest singly.
struct Chunk {
    Entry of;
    i64 start, middle, end;
};

INLINE Chunk own_chunk(const List& list) {
    i64 low = 0, high = list.count;
    while (high - low > 1) {
        i64 middle = (low + high) / 2;
        if (list.entries[middle].first_chunk <= blockIdx.x) low = middle; else high = middle;
    }
    Entry of = list.entries[low];
    i64 start = (blockIdx.x - of.first_chunk) * list.chunk, end = min(start + list.chunk, of.count);
    return {of, start, max(start, min(end, of.wide_count)), end};
}

// Calls a template with the index of each pack or single element of a chunk, and further arguments.
#define EACH_IN_CHUNK(chunk, function, ...) \
    for (i64 i = chunk.start + threadIdx.x * WIDE; i < chunk.middle; i += blockDim.x * WIDE) \
        function<WIDE>(i, __VA_ARGS__); \
    for (i64 i = chunk.middle + threadIdx.x; i < chunk.end; i += blockDim.x) function<1>(i, __VA_ARGS__)

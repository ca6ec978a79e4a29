// Functions of two elements.

enum { ADD, SUB, MUL, DIV, LARGER, SMALLER, EQUAL, LESS, MASK };

#define RESULT(formula) \
    EACH_LANE(lane) { \
        float a = left[lane], b = right[lane]; \
        left[lane] = formula; \
    } \
    break

template <int N>
INLINE void binary_at(const Place& place, const Strided& x, const Strided& y, const Strided& out, u32 op) {
    Pack<N> left = get<N>(x, place), right = get<N>(y, place);
    switch (op) {
        case ADD: RESULT(a + b);
        case SUB: RESULT(a - b);
        case MUL: RESULT(a * b);
        case DIV: RESULT(a / b);
        case LARGER: RESULT(combine(MAX, a, b));
        case SMALLER: RESULT(combine(MIN, a, b));
        case EQUAL: RESULT(a == b ? 1.0f : 0.0f);
        case LESS: RESULT(a < b ? 1.0f : 0.0f);
        case MASK: RESULT(b == 0.0f ? 0.0f : a);
    }
    put(out, place, left);
}

extern "C" __global__ void binary(Shape shape, Strided a, Strided b, Strided out, u32 op) {
    EACH_PLACE(shape, binary_at, a, b, out, op);
}

// A residual add, of whole packs. With the dtypes known to the compiler, both loads are in flight at once.
extern "C" __global__ void add_bf16(i64 packs, void* a, void* b, void* out) {
    const int N = WIDE;
    EACH_ITEM(i, packs) {
        Pack<N> sum = load_pack<N>({a, BF16}, i * N), term = load_pack<N>({b, BF16}, i * N);
        EACH_LANE(lane) sum[lane] += term[lane];
        store_pack({out, BF16}, i * N, sum);
    }
}

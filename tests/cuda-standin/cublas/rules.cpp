#include "cublas/rules.h"

#include <algorithm>

#include "core/memory.h"
#include "core/settings.h"

namespace standin {
namespace {

// The values of cublasComputeType_t and cublasMath_t.
enum { Compute32F = 68, Compute32FPedantic = 69, Compute32FFast16BF = 75, Compute32FFastTf32 = 77 };
enum { Tf32Math = 3, MathModeMask = 15 };

Layout plan_layout(const char* name, int element, bool transposed, long rows, long columns, long leading) {
    if (transposed) std::swap(rows, columns);
    REQUIRE(leading >= std::max(1L, rows), InvalidValue, "%s is %ld, but must be at least max(1, %ld)", name, leading, rows);
    return {element, rows, columns, leading};
}

int input_mantissa_bits(const GemmArguments& given, int math_mode) {
    bool all_f32 = given.type_a == F32 && given.type_b == F32 && given.type_c == F32;
    bool from_bf16 = given.type_a == BF16 && given.type_b == BF16 && (given.type_c == BF16 || given.type_c == F32);
    bool is_ampere = settings().capability >= 80;
    int compute = given.compute_type;
    REQUIRE(is_ampere || !from_bf16, NotSupported, "bf16 needs compute capability 8.0");
    if (all_f32 && compute == Compute32F && (math_mode & MathModeMask) == Tf32Math) compute = Compute32FFastTf32;
    if (all_f32 && compute == Compute32FFastTf32) return is_ampere ? 10 : 23;
    if (all_f32 && compute == Compute32FFast16BF) return is_ampere ? 7 : 23;
    REQUIRE((all_f32 || from_bf16) && (compute == Compute32F || compute == Compute32FPedantic), NotSupported,
            "types %d x %d -> %d with compute type %d are not among cuBLAS's combinations of f32 and bf16",
            given.type_a, given.type_b, given.type_c, compute);
    return 23;
}

// Matrices may interleave, as heads do. That is decided exactly when their columns are equally far apart.
bool share_an_element(const char* low, const Layout& lower, const char* high, const Layout& upper) {
    if (low > high) return share_an_element(high, upper, low, lower);
    if (!upper.bytes() || high >= low + lower.bytes()) return false;
    long pitch = lower.leading * lower.element_size(), offset = (high - low) % pitch;
    if (offset < long(lower.rows * lower.element_size())) return true;
    return offset + long(upper.rows * upper.element_size()) > pitch;
}

void check_matrix(const Context& context, const char* name, const char* begin, const Layout& layout) {
    require_device_range(context, begin, layout.bytes(), name);
    REQUIRE(!layout.bytes() || uintptr_t(begin) % layout.element_size() == 0, InvalidValue,
            "%s is not aligned to its elements", name);
}

}  // namespace

Gemm plan_gemm(const GemmArguments& given, int math_mode) {
    REQUIRE(unsigned(given.operation_a) <= 2 && unsigned(given.operation_b) <= 2, InvalidValue, "an unknown operation");
    REQUIRE(given.m >= 0 && given.n >= 0 && given.k >= 0 && given.batch_count >= 0, InvalidValue,
            "a negative size: m %d, n %d, k %d, batch %d", given.m, given.n, given.k, given.batch_count);
    int algorithm = given.algorithm;
    REQUIRE((algorithm >= -1 && algorithm <= 23) || (algorithm >= 99 && algorithm <= 115), InvalidValue,
            "unknown algorithm %d", algorithm);
    REQUIRE(given.alpha && given.beta && !in_arena(given.alpha) && !in_arena(given.beta), InvalidValue,
            "alpha and beta must point to the host's memory");
    Gemm gemm;
    gemm.transpose_a = given.operation_a;
    gemm.transpose_b = given.operation_b;
    gemm.a = plan_layout("lda", given.type_a, gemm.transpose_a, given.m, given.k, given.lda);
    gemm.b = plan_layout("ldb", given.type_b, gemm.transpose_b, given.k, given.n, given.ldb);
    gemm.c = plan_layout("ldc", given.type_c, false, given.m, given.n, given.ldc);
    gemm.input_mantissa_bits = input_mantissa_bits(given, math_mode);
    gemm.alpha = *given.alpha;
    gemm.beta = *given.beta;
    gemm.depth = gemm.alpha == 0 ? 0 : given.k;
    return gemm;
}

void check_operands(const Context& context, const Gemm& gemm, const std::vector<Operands>& batch) {
    std::vector<const char*> results;
    for (const auto& [a, b, c] : batch) {
        check_matrix(context, "A", a, gemm.a);
        check_matrix(context, "B", b, gemm.b);
        check_matrix(context, "C", c, gemm.c);
        REQUIRE(!share_an_element(a, gemm.a, c, gemm.c) && !share_an_element(b, gemm.b, c, gemm.c), InvalidValue,
                "C overlaps A or B");
        results.push_back(c);
    }
    std::sort(results.begin(), results.end());
    for (size_t i = 0; i < results.size(); i++)
        for (size_t j = i + 1; j < results.size() && results[j] < results[i] + gemm.c.bytes(); j++)
            REQUIRE(!share_an_element(results[i], gemm.c, results[j], gemm.c), InvalidValue,
                    "two of the batch's C matrices overlap");
}

void check_array_alignment(const Gemm& gemm, const std::vector<Operands>& batch) {
    int alignment = gemm.depth % 8 == 0 ? 16 : gemm.depth % 2 == 0 ? 4 : 1;
    for (const auto& [a, b, c] : batch)
        REQUIRE(!gemm.depth || (uintptr_t(a) | uintptr_t(b) | uintptr_t(c)) % alignment == 0, MisalignedAddress,
                "with k = %ld, the pointers in the arrays must be aligned to %d bytes", gemm.depth, alignment);
}

}  // namespace standin

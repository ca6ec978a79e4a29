#include "nccl/reduce.h"

#include <cstring>

#include "core/errors.h"
#include "core/floats.h"

namespace standin {
namespace {

// The values of ncclDataType_t.
enum Type { Int8, Uint8, Int32, Uint32, Int64, Uint64, Float16, Float32, Float64, Bfloat16 };

template <class T>
void reduce_as(int reduction, const std::vector<const char*>& parts, size_t count, char* result) {
    T* totals = reinterpret_cast<T*>(result);
    memcpy(result, parts[0], count * sizeof(T));
    for (size_t rank = 1; rank < parts.size(); rank++) {
        const T* part = reinterpret_cast<const T*>(parts[rank]);
        for (size_t i = 0; i < count; i++) {
            T a = totals[i], b = part[i];
            if (reduction == Sum || reduction == Average) totals[i] = a + b;
            else if (reduction == Product) totals[i] = a * b;
            // Like fmaxf and fminf, which NCCL uses, these drop a NaN.
            else if (a != a || (reduction == Maximum ? b > a : b < a)) totals[i] = b;
        }
    }
    if (reduction == Average)
        for (size_t i = 0; i < count; i++) totals[i] = totals[i] / T(parts.size());
}

}  // namespace

size_t element_size(int type) {
    constexpr size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    REQUIRE(type >= Int8 && type <= Bfloat16, InvalidValue, "invalid type %d", type);
    return sizes[type];
}

void check_reduction(int type, int reduction) {
    REQUIRE(reduction >= Sum && reduction <= Average, InvalidValue, "invalid reduction operation %d", reduction);
    REQUIRE(type != Float16, InvalidValue, "the stand-in cannot reduce f16");
}

void reduce(int type, int reduction, const std::vector<const char*>& parts, size_t count, char* result) {
    constexpr decltype(&reduce_as<float>) by_type[] = {
        reduce_as<int8_t>,   reduce_as<uint8_t>, reduce_as<int32_t>, reduce_as<uint32_t>, reduce_as<int64_t>,
        reduce_as<uint64_t>, nullptr,            reduce_as<float>,   reduce_as<double>,   reduce_as<Bf16>};
    by_type[type](reduction, parts, count, result);
}

}  // namespace standin

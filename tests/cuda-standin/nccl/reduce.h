// NCCL's element types and reductions.
#pragma once
#include <cstddef>
#include <vector>

namespace standin {

// The values of ncclRedOp_t.
enum Reduction { Sum, Product, Maximum, Minimum, Average };

// Throws for a type that is unknown, or that the stand-in cannot reduce.
size_t element_size(int type);
void check_reduction(int type, int reduction);
// Combines the ranks' parts in order, rounding to the type after each, as a ring does.
void reduce(int type, int reduction, const std::vector<const char*>& parts, size_t count, char* result);

}  // namespace standin

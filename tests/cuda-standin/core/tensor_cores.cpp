// The instructions that a whole warp runs together. Their layouts are those of the PTX ISA, in
// "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".
#include <algorithm>
#include <cstdint>

#include "core/fibers.h"
#include "core/shared_memory.h"

namespace standin {
namespace {

// Gathers each lane's operands, and has the last lane to arrive run `instruction` on them all.
// A warp runs until all its lanes wait at a barrier, so two warps are never in here at once.
template <class Operands>
void run_as_warp(Operands& local, void (*instruction)(Operands* const (&)[32])) {
    static Operands* lanes[32];
    static unsigned arrived;
    if (!waiting_lanes()) arrived = 0;
    lanes[standin_lane] = &local;
    arrived |= 1u << standin_lane;
    if (arrived == ~0u) {
        instruction(lanes);
        for (Operands* lane : lanes) lane->is_done = true;
    }
    standin_exchange(~0u, 0, standin_lane);
    if (!local.is_done) stop_kernel(IllegalInstruction, "only part of a warp reaches an mma or an ldmatrix");
}

float half_of(unsigned pair, unsigned which) { return __builtin_bit_cast(float, pair >> 16 * which << 16); }

struct MmaOperands {
    float* sums;
    const unsigned* a;
    unsigned b[2];
    bool is_done;
};

void multiply(MmaOperands* const (&lanes)[32]) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (unsigned lane = 0; lane < 32; lane++) {
        unsigned group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 8
        for (unsigned i = 0; i < 8; i++) {
            unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = half_of(lanes[lane]->a[i / 2], i % 2);
        }
#pragma GCC unroll 4
        for (unsigned i = 0; i < 4; i++)
            b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = half_of(lanes[lane]->b[i / 2], i % 2);
    }
    for (unsigned k = 0; k < 16; k++)
        for (unsigned row = 0; row < 16; row++)
            for (unsigned column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
    for (unsigned lane = 0; lane < 32; lane++)
        for (unsigned i = 0; i < 4; i++)
            lanes[lane]->sums[i] += product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
}

struct LoadOperands {
    unsigned* matrices;
    const uint16_t* row;
    bool transposed, is_done;
};

void load(LoadOperands* const (&lanes)[32]) {
    for (unsigned matrix = 0; matrix < 4; matrix++) {
        auto element = [&](unsigned row, unsigned column) -> unsigned {
            if (lanes[0]->transposed) std::swap(row, column);
            return lanes[8 * matrix + row]->row[column];
        };
        for (unsigned lane = 0; lane < 32; lane++)
            lanes[lane]->matrices[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

}  // namespace

extern "C" void standin_mma(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
    MmaOperands operands{sums, a, {b0, b1}, false};
    run_as_warp(operands, multiply);
}

extern "C" void standin_ldmatrix(unsigned* matrices, const void* row, bool transposed) {
    require_shared(row, 16, "ldmatrix");
    LoadOperands operands{matrices, static_cast<const uint16_t*>(row), transposed, false};
    run_as_warp(operands, load);
}

}  // namespace standin

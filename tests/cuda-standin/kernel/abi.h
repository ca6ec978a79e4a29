// What a compiled module and the stand-in know of each other.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace standin {

struct Parameter {
    unsigned size, alignment;
    bool is_pointer;
};

struct Kernel {
    const char* name;
    unsigned max_threads;
    const Parameter* parameters;  // Ends with one of size 0.
    void (*run_thread)(void* const* arguments);
};

struct Module {
    const Kernel* kernels;  // Ends with one without a name.
    char *shared_begin, *shared_end;
};

}  // namespace standin

extern "C" {
// One kernel runs at a time in a process, so these are plain globals.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

void standin_barrier(int line);
// Waits for the lanes in `mask`, and returns the value that lane `source` gave.
unsigned long long standin_exchange(unsigned mask, unsigned long long value, unsigned source);
extern unsigned standin_lane;

void standin_mma(float* sums, const unsigned* a, unsigned b0, unsigned b1);
void standin_ldmatrix(unsigned* matrices, const void* row, bool transposed);
void standin_start_copy(void* to, const void* from, unsigned long size, bool is_real);
void standin_wait_for_copies();
}

// Runs a grid: one block at a time, each of its threads a fiber.
#pragma once
#include "core/errors.h"
#include "kernel/abi.h"

namespace standin {

struct Launch {
    const Module* module;
    const Kernel* kernel;
    uint3 grid, block;
    size_t shared_bytes;
    void* const* arguments;
    bool backwards;
};

// Throws a `Failure` if the kernel faults.
void run_grid(const Launch& launch);
bool in_kernel();
// The lanes of the running thread's warp that wait in `standin_exchange`.
unsigned waiting_lanes();
// Abandons the grid, from inside one of its threads.
[[noreturn]] void stop_kernel(Code code, const std::string& what);

}  // namespace standin

// Device and pinned memory: filled with NaN, between guard pages, at addresses that are never reused.
#pragma once
#include "core/context.h"

namespace standin {

struct Allocation {
    char* begin;
    size_t size;
    Context* context;
    bool pinned;
};

// What neither this context nor, by CUDA_STANDIN_TAKEN_MIB, another program holds.
size_t free_bytes(const Context& context);
char* allocate(Context& context, size_t size, bool pinned);
void release(const Allocation& allocation);
void release_all(Context& context);

// Whether the address is, was or may become device or pinned memory.
bool in_arena(const void* address);
const Allocation* allocation_at(const void* address);
// Throws unless one allocation that the context's device can reach holds the whole range.
void require_device_range(const Context& context, const void* begin, size_t size, const char* name);
// Alignment leaves a gap between an allocation and its guard pages. Fails the context if it was written.
void check_margins(const Allocation& allocation, const std::string& where);
// Where a stray address lies, for a message.
std::string describe_address(const void* address);

}  // namespace standin

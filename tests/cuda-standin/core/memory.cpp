#include "core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/settings.h"

namespace standin {
namespace {

constexpr size_t page_size = 4096, cuda_alignment = 256, guard_size = 256 << 10;
constexpr size_t arena_size = size_t(4) << 40;
// All ones is NaN in every float type, and out of range as an index.
constexpr unsigned char poison = 0xff;

char* arena;
size_t arena_used = guard_size;
auto& allocations = *new std::map<const char*, Allocation>;

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

void* reserve(void* address, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap(address, size, PROT_NONE, flags, -1, 0);
}

char* first_page(const Allocation& allocation) {
    return allocation.begin - uintptr_t(allocation.begin) % page_size;
}

bool untouched(const char* begin, const char* end) {
    return begin == end || (*begin == char(poison) && !memcmp(begin, begin + 1, end - begin - 1));
}

const Allocation* allocation_below(const void* address) {
    auto after = allocations.upper_bound(static_cast<const char*>(address));
    return after == allocations.begin() ? nullptr : &std::prev(after)->second;
}

}  // namespace

size_t free_bytes(const Context& context) {
    static const char* taken_mib = getenv("CUDA_STANDIN_TAKEN_MIB");
    size_t taken = taken_mib ? strtoul(taken_mib, nullptr, 10) << 20 : 0;
    return settings().memory_bytes - std::min(taken + context.allocated, settings().memory_bytes);
}

char* allocate(Context& context, size_t size, bool pinned) {
    if (size > (pinned ? arena_size : free_bytes(context))) throw Failure{OutOfMemory, {}};
    if (!arena) {
        void* reserved = reserve(nullptr, arena_size);
        REQUIRE(reserved != MAP_FAILED, OutOfMemory, "cannot reserve address space: lift `ulimit -v`");
        arena = static_cast<char*>(reserved);
    }
    size_t mapped = round_up(size, page_size);
    char* pages = arena + arena_used;
    REQUIRE(arena_used + mapped + guard_size <= arena_size && !mprotect(pages, mapped, PROT_READ | PROT_WRITE),
            OutOfMemory, "the host cannot map %zu more bytes", size);
    arena_used += mapped + guard_size;
    if (mapped >= 4 << 20) madvise(pages, mapped, MADV_HUGEPAGE);
    memset(pages, poison, mapped);
    char* begin = pages + mapped - round_up(size, cuda_alignment);
    allocations[begin] = {begin, size, &context, pinned};
    if (!pinned) context.allocated += size;
    return begin;
}

void release(const Allocation& allocation) {
    if (!allocation.pinned) allocation.context->allocated -= allocation.size;
    reserve(first_page(allocation), round_up(allocation.size, page_size));
    allocations.erase(allocations.find(allocation.begin));
}

void release_all(Context& context) {
    for (auto next = allocations.begin(); next != allocations.end();) {
        const Allocation& allocation = (next++)->second;
        if (allocation.context == &context) release(allocation);
    }
}

bool in_arena(const void* address) { return arena && uintptr_t(address) - uintptr_t(arena) < arena_size; }

const Allocation* allocation_at(const void* address) {
    const Allocation* below = allocation_below(address);
    return below && address < below->begin + below->size ? below : nullptr;
}

void require_device_range(const Context& context, const void* begin, size_t size, const char* name) {
    if (!size) return;
    const Allocation* allocation = allocation_at(begin);
    REQUIRE(allocation, InvalidValue, "%s is %s", name, describe_address(begin).c_str());
    REQUIRE(allocation->pinned || allocation->context == &context, InvalidValue,
            "%s is on another device", name);
    size_t offset = static_cast<const char*>(begin) - allocation->begin;
    REQUIRE(size <= allocation->size - offset, InvalidValue,
            "%s overruns its allocation: %zu bytes at offset %zu of %zu", name, size, offset, allocation->size);
}

void check_margins(const Allocation& allocation, const std::string& where) {
    if (allocation.context->error) return;
    const char* begin = allocation.begin;
    if (!untouched(begin + allocation.size, begin + round_up(allocation.size, cuda_alignment)))
        allocation.context->fail(IllegalAddress, where,
                                 format("a write past the end of an allocation of %zu bytes", allocation.size));
    if (!untouched(first_page(allocation), begin))
        allocation.context->fail(IllegalAddress, where,
                                 format("a write before the start of an allocation of %zu bytes", allocation.size));
}

std::string describe_address(const void* address) {
    if (!in_arena(address)) return format("%p, which is not device memory", address);
    const Allocation* below = allocation_below(address);
    size_t offset = below ? static_cast<const char*>(address) - below->begin : 0;
    if (below && offset < below->size + guard_size / 2)
        return format("offset %zu of an allocation of %zu bytes", offset, below->size);
    return format("%p, which is freed or outside every allocation", address);
}

}  // namespace standin

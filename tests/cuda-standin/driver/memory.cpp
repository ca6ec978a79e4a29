// Allocation and copies.
#include "core/memory.h"

#include <cstring>

#include "core/counters.h"
#include "core/settings.h"
#include "core/streams.h"
#include "driver/call.h"

using namespace standin;

static void free_memory(void* address, bool pinned, const char* name) {
    if (!address) return;
    auto find = [&]() -> const Allocation& {
        const Allocation* found = allocation_at(address);
        REQUIRE(found && found->begin == address && found->pinned == pinned, InvalidValue,
                "%p is not the start of a live allocation of this kind", address);
        return *found;
    };
    Context& owner = *find().context;
    // As on a GPU, this waits for the whole device.
    count(Counter::HostWaits);
    wait_for_device(owner);
    check_margins(find(), name);
    release(find());
    owner.check();
}

static bool is_pinned(const Context& context, const void* host, size_t size) {
    if (!in_arena(host)) {
        REQUIRE(host, InvalidValue, "the host pointer is null");
        return false;
    }
    require_device_range(context, host, size, "the host side");
    REQUIRE(allocation_at(host)->pinned, InvalidValue, "the host side is device memory");
    return true;
}

static Step copy_step(void* to, const void* from, size_t size) {
    return [=] {
        for (const void* side : {static_cast<const void*>(to), from})
            REQUIRE(!in_arena(side) || allocation_at(side), IllegalAddress, "its memory was freed before it ran");
        memcpy(to, from, size);
        return true;
    };
}

extern "C" {

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    return context_call(__func__, [&](Context& context) {
        if (free) *free = free_bytes(context);
        if (total) *total = settings().memory_bytes;
    });
}

int cuMemAlloc_v2(void** address, size_t size) {
    return context_call(__func__, [&](Context& context) {
        REQUIRE(size, InvalidValue, "the size is 0");
        count(Counter::Allocations);
        output(address) = allocate(context, size, false);
    });
}

int cuMemHostAlloc(void** address, size_t size, unsigned flags) {
    return context_call(__func__, [&](Context& context) {
        REQUIRE(flags < 8, InvalidValue, "unknown flags %u", flags);
        count(Counter::PinnedAllocations);
        output(address) = size ? allocate(context, size, true) : nullptr;
    });
}

int cuMemFree_v2(void* address) {
    return context_call(__func__, [&](Context&) { free_memory(address, false, "cuMemFree_v2"); });
}

int cuMemFreeHost(void* address) {
    return context_call(__func__, [&](Context&) { free_memory(address, true, "cuMemFreeHost"); });
}

int cuMemcpyHtoDAsync_v2(void* to, const char* from, size_t size, void* handle) {
    return context_call(__func__, [&](Context& context) {
        auto stream = stream_in(context, handle);
        if (!size) return;
        require_device_range(context, to, size, "the destination");
        if (is_pinned(context, from, size)) {
            enqueue(stream, "a copy to the device", copy_step(to, from, size));
        } else {
            // Pageable memory is staged before the call returns.
            auto staged = std::make_shared<std::string>(from, size);
            Step copy = copy_step(to, staged->data(), size);
            enqueue(stream, "a copy to the device", [staged, copy] { return copy(); });
        }
    });
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, void* handle) {
    return context_call(__func__, [&](Context& context) {
        auto stream = stream_in(context, handle);
        if (!size) return;
        require_device_range(context, from, size, "the source");
        bool pinned = is_pinned(context, to, size);
        Marker copied = enqueue(stream, "a copy to the host", copy_step(to, from, size));
        if (pinned) return;
        // A copy to pageable memory returns only when it is done.
        count(Counter::HostWaits);
        copied.wait();
        context.check();
    });
}

int cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t size, void* handle) {
    return context_call(__func__, [&](Context& context) {
        auto stream = stream_in(context, handle);
        require_device_range(context, to, size, "the destination");
        require_device_range(context, from, size, "the source");
        if (!size || to == from) return;
        REQUIRE(to + size <= from || from + size <= to, InvalidValue, "the source and the destination overlap");
        enqueue(stream, "a copy on the device", copy_step(to, from, size));
    });
}

int cuMemsetD8Async(void* to, unsigned char value, size_t size, void* handle) {
    return context_call(__func__, [&](Context& context) {
        auto stream = stream_in(context, handle);
        if (!size) return;
        require_device_range(context, to, size, "the destination");
        enqueue(stream, "a memset", [=, &context] {
            require_device_range(context, to, size, "the destination");
            memset(to, value, size);
            return true;
        });
    });
}
}

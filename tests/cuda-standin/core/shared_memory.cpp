#include "core/shared_memory.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/fibers.h"

namespace standin {
namespace {

constexpr size_t shared_margin = 4096;
size_t block_shared_bytes;

struct PendingCopy {
    void* to;
    char bytes[16];
    size_t size;
};

std::vector<PendingCopy>* const pending_copies = new std::vector<PendingCopy>[1024];
bool has_copied;

std::vector<PendingCopy>& own_copies() {
    return pending_copies[(threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x];
}

}  // namespace

extern "C" {
alignas(128) char standin_shared_memory[most_shared_bytes + shared_margin];
}

void reset_shared_memory(size_t bytes) {
    block_shared_bytes = bytes;
    if (bytes) memset(standin_shared_memory, 0xff, bytes + shared_margin);
    for (unsigned thread = 0; has_copied && thread < 1024; thread++) pending_copies[thread].clear();
    has_copied = false;
}

void require_shared(const void* address, size_t bytes, const char* instruction) {
    size_t offset = static_cast<const char*>(address) - standin_shared_memory;
    if (offset >= block_shared_bytes || offset + bytes > block_shared_bytes)
        stop_kernel(IllegalAddress, format("%s is outside the block's %zu bytes of shared memory", instruction,
                                           block_shared_bytes));
    if (offset % bytes) stop_kernel(MisalignedAddress, format("%s is misaligned in shared memory", instruction));
}

bool shared_memory_is_overrun() {
    const char* margin = standin_shared_memory + block_shared_bytes;
    return block_shared_bytes && std::count(margin, margin + shared_margin, char(0xff)) != shared_margin;
}

// A copy may land at any time until its wait, so its target is NaN for all that time.
extern "C" void standin_start_copy(void* to, const void* from, unsigned long size, bool is_real) {
    require_shared(to, size, "cp.async");
    if (reinterpret_cast<size_t>(from) % size) stop_kernel(MisalignedAddress, "cp.async reads a misaligned address");
    PendingCopy copy{to, {}, size};
    if (is_real) memcpy(copy.bytes, from, size);
    own_copies().push_back(copy);
    has_copied = true;
    memset(to, 0xff, size);
}

extern "C" void standin_wait_for_copies() {
    for (const PendingCopy& copy : own_copies()) memcpy(copy.to, copy.bytes, copy.size);
    own_copies().clear();
}

}  // namespace standin

// A block's dynamic shared memory, and the asynchronous copies that fill it.
#pragma once
#include <cstddef>

namespace standin {

constexpr size_t most_shared_bytes = 227 << 10;

// Fills the next block's `bytes` with NaN, and forgets the copies that were never waited for.
void reset_shared_memory(size_t bytes);
// Stops the kernel unless these bytes are aligned to their size, and within the block's.
void require_shared(const void* address, size_t bytes, const char* instruction);
// Whether the block wrote just past its bytes.
bool shared_memory_is_overrun();

}  // namespace standin

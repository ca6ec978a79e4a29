// Counts of what the host asked for, which tests read.
#pragma once

namespace standin {

enum class Counter { HostWaits, Allocations, PinnedAllocations, Launches, Compiles, ModuleLoads, Gemms, NcclCalls };

void count(Counter counter);
// -1 for an unknown name.
long long read_counter(const char* name, bool this_thread_only);

}  // namespace standin

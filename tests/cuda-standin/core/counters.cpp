#include "core/counters.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/errors.h"

namespace standin {
namespace {

const char* const counter_names[] = {"host_waits", "allocations",  "pinned_allocations", "launches",
                                     "compiles",   "module_loads", "gemms",              "nccl_calls"};
constexpr size_t counter_count = std::size(counter_names);
std::atomic<long long> process_counts[counter_count];
thread_local long long thread_counts[counter_count];

__attribute__((destructor)) void append_counters() {
    const char* path = getenv("CUDA_STANDIN_COUNTERS");
    if (!path) return;
    FILE* file = fopen(path, "a");
    if (!file) return report("CUDA_STANDIN_COUNTERS", format("cannot open %s", path));
    for (size_t i = 0; i < counter_count; i++)
        fprintf(file, "%s\"%s\": %lld", i ? ", " : "{", counter_names[i], process_counts[i].load());
    fputs("}\n", file);
    fclose(file);
}

}  // namespace

void count(Counter counter) {
    process_counts[int(counter)]++;
    thread_counts[int(counter)]++;
}

long long read_counter(const char* name, bool this_thread_only) {
    for (size_t i = 0; i < counter_count; i++)
        if (!strcmp(name, counter_names[i]))
            return this_thread_only ? thread_counts[i] : process_counts[i].load();
    return -1;
}

}  // namespace standin

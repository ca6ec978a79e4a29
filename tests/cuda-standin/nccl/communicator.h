// A communicator, and the thread that moves all communicators' messages.
#pragma once
#include "core/streams.h"
#include "nccl/links.h"

namespace standin {

// The values of ncclResult_t.
enum NcclStatus { NcclOk, NcclCudaError, NcclSystemError, NcclInternalError, NcclInvalidArgument, NcclInvalidUsage, NcclRemoteError };

struct Communicator {
    Context* context = nullptr;
    int rank = 0;
    std::vector<Link> links;
    std::deque<Marker> unfinished;  // The ends of its operations, oldest first.
    NcclStatus async_error = NcclOk;
    bool closed = false;

    int size() const { return links.size(); }
    void close();
};

// Keeps the communicator's messages moving, and runs its queued operations once a peer waits for them.
void watch(const std::shared_ptr<Communicator>& communicator);
void wake_progress_thread();
// What ncclGetLastError returns.
std::string& last_nccl_error();

}  // namespace standin

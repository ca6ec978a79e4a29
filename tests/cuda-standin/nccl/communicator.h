// A communicator, and the thread that moves all communicators' messages.
#pragma once
#include "core/streams.h"
#include "nccl/links.h"

namespace standin {

// The values of ncclResult_t.
enum NcclStatus {
    NcclOk, NcclCudaError, NcclSystemError, NcclInternalError, NcclInvalidArgument, NcclInvalidUsage, NcclRemoteError,
    NcclInProgress,
};

struct Communicator {
    Context* context = nullptr;
    int rank = 0;
    bool blocking = true, implicit_order = false;
    std::vector<Link> links;        // Empty until it has joined.
    std::deque<Marker> unfinished;  // The ends of its operations, oldest first.
    NcclStatus async_error = NcclOk;
    // What is left of the last call. It runs late: at the third poll, or once a peer waits for it.
    Step in_progress;
    int polls = 0;
    bool finalized = false;
    std::atomic<bool> closed = false;

    int size() const { return links.size(); }
    void resume();
    // Its operations then hang until ncclCommAbort.
    void fail(NcclStatus status, const std::string& why);
    void close();
};

// Keeps the communicator's messages moving, and runs its queued operations once a peer waits for them.
void watch(const std::shared_ptr<Communicator>& communicator);
void wake_progress_thread();
// What ncclGetLastError returns.
std::string& last_nccl_error();

}  // namespace standin

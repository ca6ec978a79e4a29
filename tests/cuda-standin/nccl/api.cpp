// NCCL's functions.
#include <utility>

#include "core/counters.h"
#include "nccl/call.h"

using namespace standin;

namespace {

Handles<Communicator> communicators("communicator");

struct Group {
    int depth = 0;
    NcclStatus error = NcclOk;
    std::vector<Call> calls;
};

thread_local Group open_group;

NcclStatus status_of(Code code) {
    switch (code) {
        case InvalidValue: case InvalidHandle: return NcclInvalidArgument;
        case NotSupported: return NcclInvalidUsage;
        case NotReady: return NcclSystemError;
        default: return NcclCudaError;
    }
}

NcclStatus nccl_call(const char* name, const std::function<void()>& body) {
    Locked locked;
    try {
        body();
        return NcclOk;
    } catch (const Failure& failure) {
        report(name, failure.misuse);
        last_nccl_error() = failure.misuse.empty() ? format("Cuda failure %d", failure.code) : failure.misuse;
        return status_of(failure.code);
    }
}

NcclStatus submit(Signature signature, const char* input, char* output, void* handle, void* stream) {
    NcclStatus earlier = NcclOk;
    NcclStatus status = nccl_call(name_of(signature.kind), [&] {
        auto communicator = communicators.get(handle);
        communicator->context->check();
        if ((earlier = communicator->async_error)) return;
        Call call{communicator, stream_in(*communicator->context, stream), signature, input, output};
        call.check();
        count(Counter::NcclCalls);
        // NCCL drops an empty collective, but not an empty send or receive.
        if (!signature.count && channel_of(signature.kind) == 0) return;
        if (open_group.depth) open_group.calls.push_back(call);
        else enqueue_calls({call});
    });
    if (!status) status = earlier;
    if (status && open_group.depth) open_group.error = status;
    return status;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) {
    if (!version) return NcclInvalidArgument;
    *version = 22707;
    return NcclOk;
}

int ncclGetUniqueId(UniqueId* id) {
    if (!id) return NcclInvalidArgument;
    *id = new_unique_id();
    return NcclOk;
}

int ncclCommInitRank(void** handle, int size, UniqueId id, int rank) {
    return nccl_call(__func__, [&] {
        REQUIRE(handle, InvalidValue, "the place for the communicator is null");
        REQUIRE(rank >= 0 && rank < size, InvalidValue, "Invalid rank requested : %d/%d", rank, size);
        REQUIRE(!open_group.depth, NotSupported, "the stand-in cannot make a communicator inside a group");
        auto communicator = std::make_shared<Communicator>();
        communicator->context = &current_context();
        communicator->context->check();
        communicator->rank = rank;
        {
            Unlocked unlocked;
            communicator->links = connect_ranks(id, rank, size, uuid_of(communicator->context->device_index));
        }
        watch(communicator);
        *handle = communicators.add(communicator);
    });
}

int ncclCommDestroy(void* handle) {
    return nccl_call(__func__, [&] {
        if (!handle) return;
        auto communicator = communicators.take(handle);
        count(Counter::HostWaits);
        if (!communicator->unfinished.empty()) Marker(communicator->unfinished.back()).wait();
        communicator->close();
    });
}

int ncclCommAbort(void* handle) {
    return nccl_call(__func__, [&] {
        if (!handle) return;
        communicators.take(handle)->close();
        wake_waiters();
    });
}

int ncclCommGetAsyncError(void* handle, int* error) {
    return nccl_call(__func__, [&] {
        REQUIRE(error, InvalidValue, "the place for the error is null");
        *error = communicators.get(handle)->async_error;
    });
}

const char* ncclGetErrorString(unsigned status) {
    constexpr const char* texts[] = {"no error",
                                     "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
                                     "unhandled system error (run with NCCL_DEBUG=INFO for details)",
                                     "internal error - please report this issue to the NCCL developers",
                                     "invalid argument (run with NCCL_DEBUG=WARN for details)",
                                     "invalid usage (run with NCCL_DEBUG=WARN for details)",
                                     "remote process exited or there was a network error",
                                     "NCCL operation in progress"};
    return status < std::size(texts) ? texts[status] : "unknown result code";
}

const char* ncclGetLastError(void*) {
    Locked locked;
    thread_local std::string copy;
    return (copy = last_nccl_error()).c_str();
}

int ncclGroupStart() {
    open_group.depth++;
    return NcclOk;
}

int ncclGroupEnd() {
    NcclStatus earlier = NcclOk;
    NcclStatus status = nccl_call(__func__, [&] {
        REQUIRE(open_group.depth, NotSupported, "not in a group call");
        if (--open_group.depth) return;
        Group group = std::exchange(open_group, {});
        if ((earlier = group.error)) return;
        for (const Call& call : group.calls)
            REQUIRE(!call.communicator->closed, InvalidHandle, "a communicator was destroyed inside the group");
        enqueue_calls(group.calls);
    });
    return status ? status : earlier;
}

int ncclAllReduce(const char* input, char* output, size_t count, int type, int op, void* handle, void* stream) {
    return submit({Kind::AllReduce, type, op, 0, count}, input, output, handle, stream);
}

int ncclAllGather(const char* input, char* output, size_t count, int type, void* handle, void* stream) {
    return submit({Kind::AllGather, type, 0, 0, count}, input, output, handle, stream);
}

int ncclReduceScatter(const char* input, char* output, size_t count, int type, int op, void* handle, void* stream) {
    return submit({Kind::ReduceScatter, type, op, 0, count}, input, output, handle, stream);
}

int ncclBroadcast(const char* input, char* output, size_t count, int type, int root, void* handle, void* stream) {
    return submit({Kind::Broadcast, type, 0, root, count}, input, output, handle, stream);
}

int ncclReduce(const char* input, char* output, size_t count, int type, int op, int root, void* handle, void* stream) {
    return submit({Kind::Reduce, type, op, root, count}, input, output, handle, stream);
}

int ncclSend(const char* input, size_t count, int type, int peer, void* handle, void* stream) {
    return submit({Kind::Send, type, 0, peer, count}, input, nullptr, handle, stream);
}

int ncclRecv(char* output, size_t count, int type, int peer, void* handle, void* stream) {
    return submit({Kind::Recv, type, 0, peer, count}, nullptr, output, handle, stream);
}
}

// NCCL's functions.
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <thread>
#include <utility>

#include "core/counters.h"
#include "core/settings.h"
#include "nccl/launch.h"

using namespace standin;

namespace {

Handles<Communicator> communicators("communicator");

// The fields of ncclConfig_t that matter here.
struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
    char others[76];
    int launch_order_implicit;
};

// A thread that is in a call or an open group for a device.
class Inside {
public:
    explicit Inside(Context& context) : device(state_of(context)) { device.threads_inside++; }
    Inside(const Inside&) = delete;
    ~Inside() { device.threads_inside--; }

private:
    DeviceState& device;
};

struct Group {
    int depth = 0;
    NcclStatus error = NcclOk;
    std::vector<Call> calls;
    std::unique_ptr<Inside> inside;
    std::vector<Context*> aborted;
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

NcclStatus nccl_call(const char* name, const std::function<NcclStatus()>& body) {
    Locked locked;
    try {
        return body();
    } catch (const Failure& failure) {
        report(name, failure.misuse);
        last_nccl_error() = failure.misuse.empty() ? format("Cuda failure %d", failure.code) : failure.misuse;
        return status_of(failure.code);
    }
}

std::shared_ptr<Communicator> ready(void* handle) {
    auto communicator = communicators.get(handle);
    REQUIRE(!communicator->in_progress || communicator->async_error, InvalidValue,
            "Attempt to use communicator before the previous operation returned ncclSuccess");
    return communicator;
}

// Ends a call whose `rest` may wait for other ranks.
NcclStatus go_on_with(Communicator& communicator, Step rest) {
    communicator.in_progress = std::move(rest);
    wake_progress_thread();
    if (!communicator.blocking) return NcclInProgress;
    Inside inside(*communicator.context);
    for (communicator.resume(); communicator.in_progress && !communicator.async_error; communicator.resume()) {
        Unlocked unlocked;
        usleep(100);
    }
    return communicator.async_error;
}

bool connect_all(const std::vector<Call>& calls) {
    bool connected = true;
    for (const Call& call : calls) connected &= call.connect(calls);
    return connected;
}

NcclStatus launch(const std::vector<Call>& calls) {
    if (calls.empty()) return NcclOk;
    Communicator& communicator = *calls[0].communicator;
    for (const Call& call : calls) {
        REQUIRE(!call.communicator->closed, InvalidHandle, "a communicator was destroyed inside the group");
        REQUIRE(call.communicator.get() == &communicator, NotSupported, "the stand-in takes one communicator in a group");
    }
    DeviceState& device = state_of(*communicator.context);
    auto earlier = std::exchange(device.last_called, calls[0].communicator);
    REQUIRE(!earlier || !earlier->in_progress || earlier->async_error, NotSupported,
            "this launch may overtake another communicator's, which is still in progress");
    connect_all(calls);
    return go_on_with(communicator, [calls] {
        if (!connect_all(calls)) return false;
        enqueue_calls(calls);
        return true;
    });
}

NcclStatus submit(Signature signature, const char* input, char* output, void* handle, void* stream) {
    NcclStatus status = nccl_call(name_of(signature.kind), [&] {
        auto communicator = ready(handle);
        communicator->context->check();
        if (communicator->async_error) return communicator->async_error;
        REQUIRE(!communicator->finalized, NotSupported, "the communicator was finalized");
        Call call{communicator, stream_in(*communicator->context, stream), signature, input, output};
        call.check();
        count(Counter::NcclCalls);
        // NCCL drops an empty collective, but not an empty send or receive.
        if (!signature.count && channel_of(signature.kind) == 0) return NcclOk;
        if (!open_group.depth) return launch({call});
        if (!open_group.inside) open_group.inside = std::make_unique<Inside>(*communicator->context);
        open_group.calls.push_back(call);
        return NcclOk;
    });
    if (status && open_group.depth) open_group.error = status;
    return status;
}

// As NCCL does, it adds to the environment and overrides nothing.
void read_settings_file() {
    const char* path = getenv("NCCL_CONF_FILE");
    std::ifstream file(path ? path : "");
    for (std::string name, value; getline(file, name, '=') && getline(file, value);) setenv(name.c_str(), value.c_str(), 0);
}

void configure(Communicator& communicator, const Config* given) {
    read_settings_file();
    Config config{0, 0, 0, 1, {}, 0};
    if (given) memcpy(&config, given, std::min(given->size, sizeof config));
    REQUIRE(!given || config.magic == 0xcafebeef, InvalidValue, "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
    communicator.blocking = config.blocking != 0;
    int version = settings().nccl_version;
    if (const char* variable = getenv("NCCL_LAUNCH_ORDER_IMPLICIT"))
        communicator.implicit_order = version >= 22600 && !strcmp(variable, "1");
    else
        communicator.implicit_order = version >= 23100 && config.version >= 23100 && config.launch_order_implicit == 1;
}

// The body of a thread of its own.
void join_ranks(std::shared_ptr<Communicator> communicator, UniqueId id, int size, Uuid gpu) {
    try {
        auto links = connect_ranks(id, communicator->rank, size, gpu, communicator->closed);
        Locked locked;
        communicator->links = std::move(links);
        if (communicator->closed) communicator->close();
        else watch(communicator);
    } catch (const Failure& failure) {
        Locked locked;
        if (!communicator->closed) communicator->fail(status_of(failure.code), failure.misuse);
    }
}

}  // namespace

extern "C" {

// For the current context's device.
long long cudaStandinNcclCounter(const char* name) {
    Locked locked;
    return state_of(current_context()).counters[name];
}

int ncclGetVersion(int* version) {
    if (!version) return NcclInvalidArgument;
    *version = settings().nccl_version;
    return NcclOk;
}

int ncclGetUniqueId(UniqueId* id) {
    if (!id) return NcclInvalidArgument;
    *id = new_unique_id();
    return NcclOk;
}

int ncclCommInitRankConfig(void** handle, int size, UniqueId id, int rank, const Config* config) {
    return nccl_call(__func__, [&] {
        REQUIRE(handle, InvalidValue, "the place for the communicator is null");
        REQUIRE(rank >= 0 && rank < size, InvalidValue, "Invalid rank requested : %d/%d", rank, size);
        REQUIRE(!open_group.depth, NotSupported, "the stand-in cannot make a communicator inside a group");
        auto communicator = std::make_shared<Communicator>();
        configure(*communicator, config);
        communicator->context = &current_context();
        communicator->context->check();
        communicator->rank = rank;
        state_of(*communicator->context).counters["communicators"]++;
        *handle = communicators.add(communicator);
        std::thread(join_ranks, communicator, id, size, uuid_of(communicator->context->device_index)).detach();
        return go_on_with(*communicator, [&joining = *communicator] { return joining.size() > 0; });
    });
}

int ncclCommInitRank(void** handle, int size, UniqueId id, int rank) {
    return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

int ncclCommCount(void* handle, int* size) {
    return nccl_call(__func__, [&] {
        REQUIRE(size, InvalidValue, "the place for the count is null");
        auto communicator = ready(handle);
        *size = communicator->size();
        return communicator->async_error;
    });
}

int ncclCommFinalize(void* handle) {
    return nccl_call(__func__, [&] {
        auto communicator = ready(handle);
        REQUIRE(!std::exchange(communicator->finalized, true), InvalidValue, "the communicator was finalized already");
        Marker last = communicator->unfinished.empty() ? Marker{} : communicator->unfinished.back();
        return go_on_with(*communicator, [last] { return last.advance(); });
    });
}

int ncclCommDestroy(void* handle) {
    return nccl_call(__func__, [&] {
        if (!handle) return NcclOk;
        auto communicator = ready(handle);
        communicators.take(handle);
        count(Counter::HostWaits);
        Inside inside(*communicator->context);
        if (!communicator->unfinished.empty()) Marker(communicator->unfinished.back()).wait();
        communicator->close();
        state_of(*communicator->context).counters["clean_ends"] += communicator->finalized;
        return NcclOk;
    });
}

int ncclCommAbort(void* handle) {
    return nccl_call(__func__, [&] {
        if (!handle) return NcclOk;
        auto communicator = communicators.take(handle);
        Context& context = *communicator->context;
        // NCCL would free what that thread is using, and nobody reads the status of an abort.
        if (state_of(context).threads_inside) {
            report("ncclCommAbort", "another thread is inside NCCL");
            _Exit(3);
        }
        communicator->close();
        state_of(context).counters["aborts"]++;
        wake_waiters();
        if (open_group.depth && settings().nccl_version >= 22200) open_group.aborted.push_back(&context);
        else wait_for_launches(context);
        return NcclOk;
    });
}

int ncclCommGetAsyncError(void* handle, int* error) {
    return nccl_call(__func__, [&] {
        REQUIRE(error, InvalidValue, "the place for the error is null");
        auto communicator = communicators.get(handle);
        if (communicator->in_progress && ++communicator->polls >= 3) communicator->resume();
        *error = communicator->async_error ? communicator->async_error : communicator->in_progress ? NcclInProgress : NcclOk;
        return NcclOk;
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
    return nccl_call(__func__, [&] {
        REQUIRE(open_group.depth, NotSupported, "not in a group call");
        if (--open_group.depth) return NcclOk;
        Group group = std::exchange(open_group, {});
        for (Context* context : group.aborted) wait_for_launches(*context);
        return group.error ? group.error : launch(group.calls);
    });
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

#include "nccl/launch.h"

#include <unistd.h>

#include <set>
#include <utility>

#include "core/settings.h"

namespace standin {

struct Launch {
    std::vector<Call> calls;
    uint64_t id;  // Among those of all processes.
    std::shared_ptr<Launch> previous = {};
    Marker end = {};
    bool started = false;
    std::set<uint64_t> asked_for = {};

    Communicator& communicator() const { return *calls[0].communicator; }
    bool is_over() const { return end.reached() || communicator().closed; }

    void ask_peers(uint64_t asker) {
        if (!asked_for.insert(asker).second) return;
        for (const Call& call : calls) call.probe(asker);
        wake_progress_thread();
    }
};

namespace {

void start(const std::shared_ptr<Launch>& launch) {
    launch->started = true;
    auto previous = std::exchange(launch->previous, nullptr);
    if (previous && !previous->is_over() && !launch->communicator().closed)
        launch->communicator().fail(NcclInvalidUsage,
                                    "two communicators of a GPU run with no order between them: use one stream, or "
                                    "NCCL's implicit launch order");
    for (const Call& call : launch->calls)
        if (!call.communicator->closed) call.start();
    if (launch->communicator().size() == 1) return;
    state_of(*launch->communicator().context).running = launch;
    // A cycle of only sends and receives hangs, as on a GPU, so that the caller's own error shows.
    for (const Call& call : launch->calls)
        if (channel_of(call.signature.kind) == 0) launch->ask_peers(launch->id);
}

bool advance(const std::shared_ptr<Launch>& launch) {
    if (!launch->started) start(launch);
    bool finished = true;
    for (Call& call : launch->calls) finished &= call.communicator->closed || call.finish();
    if (finished) wake_progress_thread();
    return finished;
}

}  // namespace

DeviceState& state_of(Context& context) {
    static auto& states = *new std::map<Context*, DeviceState>;
    return states[&context];
}

void enqueue_calls(const std::vector<Call>& calls) {
    static uint64_t launches;
    auto launch = std::make_shared<Launch>(Launch{calls, uint64_t(getpid()) << 40 | launches++});
    Communicator& first = launch->communicator();
    DeviceState& device = state_of(*first.context);
    auto stream = calls[0].stream;
    // NCCL runs a communicator's operations in order, and joins all the streams of a group.
    for (const Call& call : calls) {
        enqueue_wait(stream, end_of(call.stream));
        if (!call.communicator->unfinished.empty()) enqueue_wait(stream, call.communicator->unfinished.back());
    }
    if (first.size() > 1) launch->previous = std::exchange(device.latest, launch);
    if (const auto& previous = launch->previous) {
        if (first.implicit_order && previous->communicator().implicit_order) enqueue_wait(stream, previous->end);
        device.counters["changes_of_stream"] += previous->end.stream != stream;
    }
    device.counters[stream->priority == highest_priority ? "urgent_launches" : "plain_launches"]++;
    launch->end = enqueue(stream, name_of(calls[0].signature.kind), [launch] { return advance(launch); });
    for (const Call& call : calls) {
        enqueue_wait(call.stream, launch->end);
        call.communicator->unfinished.push_back(launch->end);
    }
    wake_progress_thread();
}

void answer_probes(Communicator& communicator) {
    for (int peer = 0; peer < communicator.size(); peer++) {
        Link& link = communicator.links[peer];
        for (const Probe& probe : std::exchange(link.probes, {})) {
            auto running = state_of(*communicator.context).running;
            bool has_started_the_call = link.posted[counterpart(probe.channel)] >= probe.posted;
            if (has_started_the_call || !running || running->is_over()) continue;
            if (probe.launch != running->id)
                running->ask_peers(probe.launch);
            else if (!settings().silent_loss)
                running->communicator().fail(NcclInvalidUsage, "the ranks' calls are in different orders, so they wait for each other");
        }
    }
}

void wait_for_launches(Context& context) {
    if (auto latest = state_of(context).latest) latest->end.wait();
}

}  // namespace standin

#include "nccl/communicator.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <list>
#include <thread>

#include "nccl/launch.h"

namespace standin {
namespace {

auto& watched = *new std::list<std::shared_ptr<Communicator>>;
int wake_signal = -1;

bool a_peer_waits_or_is_gone(const Communicator& communicator) {
    for (int peer = 0; peer < communicator.size(); peer++) {
        const Link& link = communicator.links[peer];
        if (peer != communicator.rank && link.socket < 0) return true;
        for (const auto& messages : link.inbox)
            if (!messages.empty()) return true;
    }
    return false;
}

// A GPU would have started these long ago, so a peer must not have to wait for this rank's host.
void serve_peers(Communicator& communicator) {
    if (a_peer_waits_or_is_gone(communicator)) communicator.resume();
    auto& unfinished = communicator.unfinished;
    while (!unfinished.empty() &&
           (unfinished.front().reached() || (a_peer_waits_or_is_gone(communicator) && unfinished.front().advance())))
        unfinished.pop_front();
}

[[noreturn]] void make_progress() {
    for (;;) {
        std::vector<pollfd> sockets = {{wake_signal, POLLIN, 0}};
        {
            Locked locked;
            eventfd_t wakes;
            eventfd_read(wake_signal, &wakes);
            watched.remove_if([](const auto& communicator) { return communicator->closed.load(); });
            for (const auto& communicator : watched)
                for (Link& link : communicator->links) link.transfer();
            for (const auto& communicator : watched) serve_peers(*communicator);
            for (const auto& communicator : watched) answer_probes(*communicator);
            for (const auto& communicator : watched)
                for (const Link& link : communicator->links)
                    sockets.push_back({link.socket, short(link.is_flushed() ? POLLIN : POLLIN | POLLOUT), 0});
            wake_waiters();
        }
        poll(sockets.data(), sockets.size(), -1);
    }
}

}  // namespace

void Communicator::resume() {
    if (!in_progress || async_error || !in_progress()) return;
    in_progress = nullptr;
    polls = 0;
}

void Communicator::fail(NcclStatus status, const std::string& why) {
    if (async_error) return;
    async_error = status;
    last_nccl_error() = why;
    if (status == NcclInvalidUsage) report("NCCL", why);
}

void Communicator::close() {
    closed = true;
    in_progress = nullptr;
    for (Link& link : links) link.close();
    unfinished.clear();
    wake_progress_thread();
}

void watch(const std::shared_ptr<Communicator>& communicator) {
    if (wake_signal < 0) {
        wake_signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        std::thread(make_progress).detach();
    }
    watched.push_back(communicator);
    wake_progress_thread();
}

void wake_progress_thread() { eventfd_write(wake_signal, 1); }

std::string& last_nccl_error() {
    static auto& text = *new std::string;
    return text;
}

}  // namespace standin

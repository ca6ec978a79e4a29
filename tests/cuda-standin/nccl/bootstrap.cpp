// How the ranks of a new communicator find each other: abstract Unix sockets named by the unique id.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>

#include "nccl/links.h"

namespace standin {
namespace {

using Clock = std::chrono::steady_clock;
// NCCL waits for ever. A test is better off failing.
constexpr std::chrono::seconds patience(120);
constexpr char id_prefix[] = "cuda-standin-";

// NCCL refuses two ranks that agree in both.
using Seat = std::pair<size_t, Uuid>;

struct Hello {
    int rank, size;
    Seat seat;
};

size_t host_hash() {
    const char* id = getenv("NCCL_HOSTID");
    return id ? std::hash<std::string>()(id) : 0;
}

struct Socket {
    int descriptor;

    explicit Socket(int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) : descriptor(opened) {
        REQUIRE(opened >= 0, NotReady, "no socket: %s", strerror(errno));
    }
    Socket(const Socket&) = delete;
    ~Socket() {
        if (descriptor >= 0) close(descriptor);
    }
};

bool attach(decltype(connect) action, const Socket& socket, const UniqueId& id, int rank) {
    sockaddr_un address{AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%d", id.name, rank);
    return !action(socket.descriptor, reinterpret_cast<sockaddr*>(&address), sizeof address);
}

struct Deadline {
    Clock::time_point time;
    const std::atomic<bool>& aborted;
};

void check_deadline(const Deadline& deadline) {
    if (deadline.aborted) throw Failure{NotReady, {}};
    REQUIRE(Clock::now() < deadline.time, NotReady, "a rank did not call ncclCommInitRank");
}

void await_input(const Socket& socket, const Deadline& deadline) {
    for (pollfd input{socket.descriptor, POLLIN, 0}; poll(&input, 1, 100) <= 0;) check_deadline(deadline);
}

Hello greet(const Socket& socket, const Hello& local, const Deadline& deadline) {
    Hello peer;
    send(socket.descriptor, &local, sizeof local, MSG_NOSIGNAL);
    await_input(socket, deadline);
    REQUIRE(recv(socket.descriptor, &peer, sizeof peer, MSG_WAITALL) == sizeof peer, NotReady,
            "a rank left during ncclCommInitRank");
    REQUIRE(peer.size == local.size, NotSupported, "rank %d has %d ranks, but rank %d has %d", local.rank, local.size,
            peer.rank, peer.size);
    return peer;
}

}  // namespace

UniqueId new_unique_id() {
    static std::atomic<int> made;
    UniqueId id{};
    snprintf(id.name, sizeof id.name, "%s%d-%lx-%d", id_prefix, getpid(), Clock::now().time_since_epoch().count(), made++);
    return id;
}

std::vector<Link> connect_ranks(const UniqueId& id, int rank, int size, const Uuid& gpu, const std::atomic<bool>& aborted) {
    REQUIRE(!strncmp(id.name, id_prefix, strlen(id_prefix)), InvalidValue, "the id is not from ncclGetUniqueId");
    Deadline deadline{Clock::now() + patience, aborted};
    Socket listener;
    REQUIRE(attach(bind, listener, id, rank) && !listen(listener.descriptor, size), NotSupported,
            "two callers claim rank %d", rank);

    std::vector<std::unique_ptr<Socket>> sockets(size);
    std::vector<Seat> seats(size, {host_hash(), gpu});
    for (int met = 0; met < size - 1; met++) {
        std::unique_ptr<Socket> socket;
        if (met < rank) {
            socket = std::make_unique<Socket>();
            for (; !attach(connect, *socket, id, met); usleep(1000)) check_deadline(deadline);
        } else {
            await_input(listener, deadline);
            socket = std::make_unique<Socket>(accept4(listener.descriptor, nullptr, nullptr, SOCK_CLOEXEC));
        }
        Hello peer = greet(*socket, {rank, size, seats[rank]}, deadline);
        seats[peer.rank] = peer.seat;
        sockets[peer.rank] = std::move(socket);
    }
    for (int i = 0; i < size; i++)
        for (int j = 0; j < i; j++)
            REQUIRE(seats[i] != seats[j], NotSupported, "Duplicate GPU detected : rank %d and rank %d", j, i);

    std::vector<Link> links(size);
    for (int peer = 0; peer < size; peer++)
        if (sockets[peer]) std::swap(links[peer].socket, sockets[peer]->descriptor);
    return links;
}

}  // namespace standin

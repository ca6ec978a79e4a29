// A Unix socket to each other rank of a communicator, and the messages on it.
#pragma once
#include <atomic>
#include <deque>

#include "core/context.h"

namespace standin {

enum class Kind { AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Send, Recv };

// What ranks must agree on.
struct Signature {
    Kind kind;
    int type, reduction, root;
    size_t count;
};

struct Message {
    Signature signature;
    std::string payload;
};

// Collectives, sends and receives are each matched in order, but not with one another.
inline int channel_of(Kind kind) { return kind == Kind::Send ? 1 : kind == Kind::Recv ? 2 : 0; }

// The channel whose messages answer those of another.
inline int counterpart(int channel) { return channel ? 3 - channel : 0; }

// Asks whether the receiver is held up before it has started the sender's `posted`th call of a channel.
struct Probe {
    uint64_t launch;  // The one that asked first.
    int channel;
    uint64_t posted;
};

// Never blocks.
class Link {
public:
    int socket = -1;  // Negative for a rank's own link, and once the peer is gone.
    std::deque<Message> inbox[3];
    uint64_t posted[3] = {};
    // Whether this rank, and the peer, have asked to connect each channel.
    bool offered[3] = {}, peer_offered[3] = {};
    // The `directions` of each side's first offer to send or receive.
    int first_directions = 0, peer_first_directions = 0;
    std::deque<Probe> probes;

    void post(const Signature& signature, const char* payload, size_t size);
    // `directions` is the bitwise or of the channels of all its group's calls with this peer.
    void offer(int channel, int directions);
    void probe(uint64_t launch, int channel);
    bool is_flushed() const { return outbox.empty(); }
    void transfer();
    void close();

private:
    struct Header {
        enum Purpose { Data, Offer, Question } purpose;
        Signature signature;
        Probe probe;  // An offer uses only its channel.
        size_t size;
        int directions = 0;
    };

    void send_header(const Header& next, const char* bytes);
    void flush();

    std::deque<std::string> outbox;
    size_t sent = 0, received = 0;
    Header header{};
    std::string payload;
};

struct UniqueId {
    char name[128];
};

UniqueId new_unique_id();
// Blocks until all ranks have come. Throws once `aborted`, or if they disagree, or share a GPU and an NCCL_HOSTID.
std::vector<Link> connect_ranks(const UniqueId& id, int rank, int size, const Uuid& gpu, const std::atomic<bool>& aborted);

}  // namespace standin

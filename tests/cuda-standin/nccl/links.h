// A Unix socket to each other rank of a communicator, and the messages on it.
#pragma once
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

// Never blocks.
class Link {
public:
    int socket = -1;  // Negative for a rank's own link, and once the peer is gone.
    std::deque<Message> inbox[3];

    void post(const Signature& signature, const char* payload, size_t size);
    bool is_flushed() const { return outbox.empty(); }
    void transfer();
    void close();

private:
    struct Header {
        Signature signature;
        size_t size;
    };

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
// Blocks until all ranks have come. Throws if they disagree, or share a GPU and an NCCL_HOSTID.
std::vector<Link> connect_ranks(const UniqueId& id, int rank, int size, const Uuid& gpu);

}  // namespace standin

// One rank's part in a collective, a send or a receive.
#pragma once
#include "nccl/communicator.h"

namespace standin {

struct Call {
    std::shared_ptr<Communicator> communicator;
    std::shared_ptr<Stream> stream;
    Signature signature;  // Its root is the peer of a send or a receive.
    const char* input;
    char* output;

    // Throws if the arguments break NCCL's rules.
    void check() const;
    // Asks its peers to connect, as NCCL does at their first call. True once they all have.
    bool connect(const std::vector<Call>& group) const;
    // Sends each peer the signature, and the data that it needs.
    void start() const;
    // Takes the messages that have come. True once it has them all, and has written the result.
    bool finish();
    // Asks its peers, on behalf of `launch`, what holds them up.
    void probe(uint64_t launch) const;

    std::map<int, Message> received = {};
    bool finished = false;

private:
    bool involves(int peer) const;
    size_t part_size() const;
    size_t input_size() const;
    size_t output_size() const;
    bool receive_from(int peer);
    void write_result() const;
};

const char* name_of(Kind kind);

}  // namespace standin

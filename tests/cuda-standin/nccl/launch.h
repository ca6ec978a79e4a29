// Calls that make progress together, as a group's do, and their order on a device.
#pragma once
#include "nccl/call.h"

namespace standin {

struct Launch;

// What all communicators of one device share.
struct DeviceState {
    // Of those with peers, which run one at a time: the worst that a GPU may do.
    std::shared_ptr<Launch> latest, running;
    std::shared_ptr<Communicator> last_called;
    int threads_inside = 0;
    std::map<std::string, long long> counters;
};

DeviceState& state_of(Context& context);
// The calls are of one communicator.
void enqueue_calls(const std::vector<Call>& calls);
// Fails a communicator if its peers' questions have come round in a cycle, and else passes them on.
void answer_probes(Communicator& communicator);
// Blocks until the device has run all that NCCL has given it, as freeing memory would.
void wait_for_launches(Context& context);

}  // namespace standin

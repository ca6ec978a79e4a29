#include "nccl/call.h"

#include <cstring>

#include "core/memory.h"
#include "core/settings.h"
#include "nccl/reduce.h"

namespace standin {
namespace {

bool reduces(Kind kind) { return kind == Kind::AllReduce || kind == Kind::ReduceScatter || kind == Kind::Reduce; }
Kind answer_to(Kind kind) { return kind == Kind::Send ? Kind::Recv : kind == Kind::Recv ? Kind::Send : kind; }

bool agree(const Signature& local, const Signature& peer) {
    return peer.kind == answer_to(local.kind) && peer.count == local.count && peer.type == local.type &&
           peer.reduction == local.reduction && (peer.root == local.root || channel_of(local.kind) != 0);
}

std::string describe(const Signature& call) {
    return format("%s(count %zu, type %d, op %d, root or peer %d)", name_of(call.kind), call.count, call.type,
                  call.reduction, call.root);
}

// NCCL connects all of a group's directions to a peer at once, and fails or hangs if the peer asks for others.
bool first_groups_differ(const Link& link) {
    constexpr int both = 3;
    int local = link.first_directions, peer = link.peer_first_directions;
    return local && peer && peer != (local == both ? both : counterpart(local));
}

void miss(Communicator& communicator, int peer) {
    if (communicator.links[peer].socket < 0 && !settings().silent_loss)
        communicator.fail(NcclRemoteError, format("Connection closed by remote peer, rank %d", peer));
}

}  // namespace

const char* name_of(Kind kind) {
    constexpr const char* names[] = {"ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclBroadcast",
                                     "ncclReduce",    "ncclSend",      "ncclRecv"};
    return names[int(kind)];
}

bool Call::involves(int peer) const { return channel_of(signature.kind) == 0 || peer == signature.root; }

size_t Call::part_size() const { return signature.count * element_size(signature.type); }

size_t Call::input_size() const {
    Kind kind = signature.kind;
    if (kind == Kind::Recv || (kind == Kind::Broadcast && communicator->rank != signature.root)) return 0;
    return part_size() * (kind == Kind::ReduceScatter ? communicator->size() : 1);
}

size_t Call::output_size() const {
    Kind kind = signature.kind;
    if (kind == Kind::Send || (kind == Kind::Reduce && communicator->rank != signature.root)) return 0;
    return part_size() * (kind == Kind::AllGather ? communicator->size() : 1);
}

void Call::check() const {
    Kind kind = signature.kind;
    REQUIRE(signature.root >= 0 && signature.root < communicator->size(), InvalidValue,
            "invalid root or peer %d (should be in the 0..%d range)", signature.root, communicator->size());
    REQUIRE(signature.count < size_t(1) << 48, InvalidValue, "the count is %zu", signature.count);
    if (reduces(kind)) check_reduction(signature.type, signature.reduction);
    size_t in = input_size(), out = output_size(), alignment = element_size(signature.type);
    require_device_range(*communicator->context, input, in, "sendbuff");
    require_device_range(*communicator->context, output, out, "recvbuff");
    REQUIRE((!in || uintptr_t(input) % alignment == 0) && (!out || uintptr_t(output) % alignment == 0), InvalidValue,
            "a buffer is not aligned to its elements");
    size_t own_part = communicator->rank * part_size();
    bool in_place = input + (kind == Kind::ReduceScatter ? own_part : 0) == output + (kind == Kind::AllGather ? own_part : 0);
    REQUIRE(!in || !out || in_place || input + in <= output || output + out <= input, InvalidValue,
            "sendbuff and recvbuff overlap, but not as an in-place call requires");
}

bool Call::connect(const std::vector<Call>& group) const {
    int channel = channel_of(signature.kind), directions = 0;
    for (const Call& call : group)
        if (channel && call.signature.root == signature.root) directions |= channel_of(call.signature.kind);
    bool connected = true;
    for (int peer = 0; peer < communicator->size(); peer++) {
        if (!involves(peer) || peer == communicator->rank) continue;
        Link& link = communicator->links[peer];
        link.offer(channel, directions);
        if (first_groups_differ(link)) {
            communicator->fail(NcclInvalidUsage, format("the first sends and receives between ranks %d and %d are not grouped alike",
                                                        communicator->rank, peer));
            return false;
        }
        if (link.peer_offered[counterpart(channel)]) continue;
        connected = false;
        miss(*communicator, peer);
    }
    return connected;
}

void Call::start() const {
    check();
    for (int peer = 0; peer < communicator->size(); peer++) {
        if (!involves(peer)) continue;
        bool needs_data = input_size() && (signature.kind != Kind::Reduce || peer == signature.root);
        const char* part = !needs_data ? "" : input + (signature.kind == Kind::ReduceScatter ? peer * part_size() : 0);
        size_t size = needs_data ? part_size() : 0;
        Link& link = communicator->links[peer];
        if (peer == communicator->rank) link.inbox[channel_of(signature.kind)].push_back({signature, {part, size}});
        else link.post(signature, part, size);
    }
}

bool Call::receive_from(int peer) {
    Link& link = communicator->links[peer];
    auto& messages = link.inbox[counterpart(channel_of(signature.kind))];
    // Only once its own data has left, as the process may exit right after this call.
    if (!link.is_flushed()) return false;
    if (received.count(peer)) return true;
    if (messages.empty()) {
        if (peer == communicator->rank)
            communicator->fail(NcclInvalidUsage, "a send to oneself and its receive must be in one group");
        else miss(*communicator, peer);
        return false;
    }
    if (!agree(signature, messages.front().signature)) {
        communicator->fail(NcclInvalidUsage,
                           format("rank %d calls %s, but rank %d calls %s", communicator->rank, describe(signature).c_str(),
                                  peer, describe(messages.front().signature).c_str()));
        return false;
    }
    received[peer] = std::move(messages.front());
    messages.pop_front();
    return true;
}

void Call::write_result() const {
    if (!output_size()) return;
    require_device_range(*communicator->context, output, output_size(), "recvbuff");
    std::vector<const char*> parts;
    for (const auto& [peer, message] : received)
        if (!message.payload.empty()) parts.push_back(message.payload.data());
    if (reduces(signature.kind)) return reduce(signature.type, signature.reduction, parts, signature.count, output);
    for (size_t i = 0; i < parts.size(); i++) memcpy(output + i * part_size(), parts[i], part_size());
}

bool Call::finish() {
    if (finished) return true;
    bool complete = true;
    for (int peer = 0; peer < communicator->size(); peer++)
        if (involves(peer)) complete &= !communicator->async_error && receive_from(peer);
    if (!complete) return false;
    write_result();
    received.clear();
    return finished = true;
}

void Call::probe(uint64_t launch) const {
    for (int peer = 0; peer < communicator->size(); peer++)
        if (involves(peer)) communicator->links[peer].probe(launch, channel_of(signature.kind));
}

}  // namespace standin

#include "nccl/links.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace standin {

void Link::post(const Signature& signature, const char* bytes, size_t size) {
    posted[channel_of(signature.kind)]++;
    send_header({Header::Data, signature, {}, size}, bytes);
}

void Link::offer(int channel, int directions) {
    if (!first_directions) first_directions = directions;
    if (!std::exchange(offered[channel], true)) send_header({Header::Offer, {}, {0, channel, 0}, 0, directions}, "");
}

void Link::probe(uint64_t launch, int channel) {
    send_header({Header::Question, {}, {launch, channel, posted[channel]}, 0}, "");
}

void Link::send_header(const Header& next, const char* bytes) {
    if (socket < 0) return;
    outbox.emplace_back(reinterpret_cast<const char*>(&next), sizeof next).append(bytes, next.size);
    flush();
}

// A failure is left for the reading side to find, after what the peer had sent.
void Link::flush() {
    while (!outbox.empty()) {
        const std::string& bytes = outbox.front();
        ssize_t size = send(socket, bytes.data() + sent, bytes.size() - sent, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (size < 0) return;
        if ((sent += size) < bytes.size()) continue;
        outbox.pop_front();
        sent = 0;
    }
}

void Link::transfer() {
    if (socket < 0) return;
    flush();
    for (;;) {
        bool in_header = received < sizeof header;
        char* to = in_header ? reinterpret_cast<char*>(&header) + received : &payload[received - sizeof header];
        ssize_t size = recv(socket, to, sizeof header + (in_header ? 0 : header.size) - received, MSG_DONTWAIT);
        if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
        if (size <= 0) return close();
        if ((received += size) == sizeof header) payload.resize(header.size);
        if (received < sizeof header || received < sizeof header + header.size) continue;
        if (!peer_first_directions) peer_first_directions = header.directions;
        if (header.purpose == Header::Offer) peer_offered[header.probe.channel] = true;
        else if (header.purpose == Header::Question) probes.push_back(header.probe);
        else inbox[channel_of(header.signature.kind)].push_back({header.signature, std::move(payload)});
        received = 0;
    }
}

void Link::close() {
    if (socket < 0) return;
    // The progress thread may be polling this socket, which would keep it open.
    shutdown(socket, SHUT_RDWR);
    ::close(socket);
    socket = -1;
    outbox.clear();
}

}  // namespace standin

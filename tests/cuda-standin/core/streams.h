// Streams queue their work, and run it only when something needs its result.
#pragma once
#include <deque>
#include <functional>

#include "core/context.h"

namespace standin {

// Returns false while it waits for another rank, and is then called again.
// A `Failure` that it throws becomes the context's sticky error.
using Step = std::function<bool()>;

constexpr int highest_priority = -5;

struct Stream {
    Context* context = nullptr;
    bool blocking = false;  // Ordered with the default stream.
    bool destroyed = false;
    int priority = 0;  // Lower is more urgent. It changes nothing here.
    std::deque<std::pair<std::string, Step>> queue;
    uint64_t finished = 0;
    int polls = 0;
};

// A point in a stream. The default one has always been reached.
struct Marker {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;

    bool reached() const;
    // Runs only what must precede this point. False if that waits for another rank.
    bool advance() const;
    // Blocks, letting other threads in, until the point is reached or the context fails.
    void wait() const;
};

Handles<Stream>& stream_handles();
std::shared_ptr<Stream> new_stream(Context& context, bool blocking);
// Throws unless the handle is a stream of this context, or null for its default stream.
std::shared_ptr<Stream> stream_in(Context& context, void* handle);

Marker end_of(const std::shared_ptr<Stream>& stream);
Marker enqueue(const std::shared_ptr<Stream>& stream, std::string name, Step step);
void enqueue_wait(const std::shared_ptr<Stream>& stream, const Marker& marker);
void wait_for_device(Context& context);
// Has the threads in `Marker::wait` look again.
void wake_waiters();

}  // namespace standin

#include "core/streams.h"

#include <algorithm>
#include <condition_variable>

namespace standin {
namespace {

// A real queue is finite too, and this bounds the memory of a program that never waits.
constexpr size_t longest_queue = 8192;
auto& progress = *new std::condition_variable;

Marker last_of(const std::shared_ptr<Stream>& stream) {
    return {stream, stream->finished + stream->queue.size()};
}

void push_wait(Stream& stream, const Marker& marker) {
    if (!marker.reached() && marker.stream.get() != &stream)
        stream.queue.emplace_back("a wait", [marker] { return marker.advance(); });
}

void order_with_default_stream(Stream& stream) {
    Context& context = *stream.context;
    if (stream.blocking) push_wait(stream, last_of(context.default_stream));
    if (&stream != context.default_stream.get()) return;
    for (const auto& other : context.streams)
        if (other->blocking) push_wait(stream, last_of(other));
}

}  // namespace

bool Marker::reached() const { return !stream || stream->finished >= position || stream->context->error; }

bool Marker::advance() const {
    while (!reached()) {
        auto& [name, step] = stream->queue.front();
        try {
            if (!step()) return false;
        } catch (const Failure& failure) {
            stream->context->fail(failure.code == InvalidValue ? IllegalAddress : failure.code, name, failure.misuse);
        }
        stream->queue.pop_front();
        stream->finished++;
        wake_waiters();
    }
    return true;
}

void Marker::wait() const {
    std::unique_lock<std::mutex> lock(state_mutex(), std::adopt_lock);
    while (!advance()) progress.wait(lock);
    lock.release();
}

Handles<Stream>& stream_handles() {
    static Handles<Stream> handles("stream");
    return handles;
}

std::shared_ptr<Stream> new_stream(Context& context, bool blocking) {
    auto& streams = context.streams;
    auto is_spent = [](const auto& stream) { return stream->destroyed && stream->queue.empty(); };
    streams.erase(std::remove_if(streams.begin(), streams.end(), is_spent), streams.end());
    auto stream = std::make_shared<Stream>();
    stream->context = &context;
    stream->blocking = blocking;
    streams.push_back(stream);
    return stream;
}

std::shared_ptr<Stream> stream_in(Context& context, void* handle) {
    constexpr uintptr_t legacy_stream = 1;
    if (uintptr_t(handle) <= legacy_stream) return context.default_stream;
    auto stream = stream_handles().get(handle);
    REQUIRE(stream->context == &context, InvalidHandle, "the stream belongs to another device");
    return stream;
}

Marker end_of(const std::shared_ptr<Stream>& stream) {
    order_with_default_stream(*stream);
    return last_of(stream);
}

Marker enqueue(const std::shared_ptr<Stream>& stream, std::string name, Step step) {
    if (stream->queue.size() >= longest_queue)
        Marker{stream, last_of(stream).position - longest_queue / 2}.advance();
    order_with_default_stream(*stream);
    stream->queue.emplace_back(std::move(name), std::move(step));
    return last_of(stream);
}

void enqueue_wait(const std::shared_ptr<Stream>& stream, const Marker& marker) { push_wait(*stream, marker); }

void wait_for_device(Context& context) {
    std::vector<Marker> ends;
    for (const auto& stream : context.streams) ends.push_back(last_of(stream));
    // Newest stream first: any order is legal, and this is the less expected one.
    for (auto end = ends.rbegin(); end != ends.rend(); ++end) end->advance();
    for (const Marker& end : ends) end.wait();
}

void wake_waiters() { progress.notify_all(); }

}  // namespace standin

// Streams and events.
#include "core/streams.h"

#include <algorithm>

#include "core/counters.h"
#include "driver/call.h"

using namespace standin;

namespace {

struct Event {
    Context* context;
    Marker marker;
    int polls = 0;
};

Handles<Event> events("event");

// The first poll of unfinished work finds it unfinished. The next runs it.
void poll_marker(const Marker& marker, int& polls) {
    if (!marker.reached() && !(polls++ && marker.advance())) throw Failure{NotReady, {}};
    polls = 0;
}

}  // namespace

extern "C" {

int cuStreamCreate(void** stream, unsigned flags) {
    return context_call(__func__, [&](Context& context) {
        REQUIRE(flags <= 1, InvalidValue, "unknown flags %u", flags);
        output(stream) = stream_handles().add(new_stream(context, flags == 0));
    });
}

int cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
    return context_call(__func__, [&](Context&) {
        if (lowest) *lowest = 0;
        if (highest) *highest = highest_priority;
    });
}

int cuStreamCreateWithPriority(void** handle, unsigned flags, int priority) {
    return context_call(__func__, [&](Context& context) {
        REQUIRE(flags <= 1, InvalidValue, "unknown flags %u", flags);
        auto stream = new_stream(context, flags == 0);
        stream->priority = std::clamp(priority, highest_priority, 0);
        output(handle) = stream_handles().add(stream);
    });
}

int cuStreamDestroy_v2(void* stream) {
    return context_call(__func__, [&](Context&) { stream_handles().take(stream)->destroyed = true; });
}

int cuStreamSynchronize(void* stream) {
    return context_call(__func__, [&](Context& context) {
        count(Counter::HostWaits);
        end_of(stream_in(context, stream)).wait();
        context.check();
    });
}

int cuStreamQuery(void* handle) {
    return context_call(__func__, [&](Context& context) {
        auto stream = stream_in(context, handle);
        poll_marker(end_of(stream), stream->polls);
        context.check();
    });
}

int cuStreamWaitEvent(void* stream, void* event, unsigned flags) {
    return context_call(__func__, [&](Context& context) {
        REQUIRE(!flags, InvalidValue, "the flags must be 0 outside a graph");
        enqueue_wait(stream_in(context, stream), events.get(event)->marker);
    });
}

int cuEventCreate(void** event, unsigned flags) {
    return context_call(__func__, [&](Context& context) {
        REQUIRE(flags < 8 && (flags & 6) != 4, InvalidValue, "bad flags %u", flags);
        output(event) = events.add(std::make_shared<Event>(Event{&context, {}}));
    });
}

int cuEventRecord(void* handle, void* stream) {
    return context_call(__func__, [&](Context&) {
        auto event = events.get(handle);
        event->marker = end_of(stream_in(*event->context, stream));
        event->polls = 0;
    });
}

int cuEventQuery(void* handle) {
    return context_call(__func__, [&](Context&) {
        auto event = events.get(handle);
        poll_marker(event->marker, event->polls);
        event->context->check();
    });
}

int cuEventSynchronize(void* handle) {
    return context_call(__func__, [&](Context&) {
        count(Counter::HostWaits);
        Event event = *events.get(handle);
        event.marker.wait();
        event.context->check();
    });
}

int cuEventDestroy_v2(void* event) {
    return context_call(__func__, [&](Context&) { events.take(event); });
}
}

// Devices, their primary contexts, and the one lock that guards all of the stand-ins' state.
#pragma once
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/errors.h"

namespace standin {

std::mutex& state_mutex();

struct Locked {
    std::lock_guard<std::mutex> guard{state_mutex()};
};

// Lets other threads in for a scope, inside a `Locked` one.
struct Unlocked {
    Unlocked() { state_mutex().unlock(); }
    ~Unlocked() { state_mutex().lock(); }
};

struct Stream;
using Uuid = std::array<unsigned char, 16>;

// Never freed, so that a handle that outlives its context can be told so.
struct Context {
    int device_index = 0;
    bool destroyed = false;
    Code error = Success;  // Sticky.
    size_t allocated = 0;
    long launches = 0;
    std::shared_ptr<Stream> default_stream;
    std::vector<std::shared_ptr<Stream>> streams;

    // Throws the sticky error, if there is one.
    void check() const;
    void fail(Code code, const std::string& where, const std::string& what);
};

// A CUcontext is the address of one of these.
struct Device {
    int index;  // Before CUDA_VISIBLE_DEVICES.
    int retains = 0;
    Context* primary = nullptr;
};

void initialize();
std::vector<Device>& devices();
Uuid uuid_of(int device_index);
Device*& current_device();
Context& current_context();

// Handles are never reused, so a use after destruction is always seen.
void* fresh_handle();

template <class T>
class Handles {
public:
    explicit Handles(const char* kind) : kind(kind) {}

    void* add(std::shared_ptr<T> object) {
        return objects.emplace(fresh_handle(), std::move(object)).first->first;
    }

    std::shared_ptr<T> get(void* handle) const {
        auto found = objects.find(handle);
        REQUIRE(found != objects.end(), InvalidHandle, "%p is no %s, or was destroyed", handle, kind);
        REQUIRE(!found->second->context->destroyed, ContextIsDestroyed,
                "the %s outlived the last release of its context", kind);
        return found->second;
    }

    std::shared_ptr<T> take(void* handle) {
        auto object = get(handle);
        objects.erase(handle);
        return object;
    }

private:
    const char* kind;
    // Leaked, as other threads may still call while the process exits.
    std::map<void*, std::shared_ptr<T>>& objects = *new std::map<void*, std::shared_ptr<T>>;
};

}  // namespace standin

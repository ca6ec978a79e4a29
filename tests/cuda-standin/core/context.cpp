#include "core/context.h"

#include <cstdlib>
#include <cstring>

#include "core/settings.h"

namespace standin {
namespace {

std::vector<Device>* visible_devices;

// An entry of CUDA_VISIBLE_DEVICES is an index or the start of a UUID. -1 if it names no device.
int device_named(const std::string& entry) {
    for (int index = 0; index < settings().devices; index++) {
        std::string name = "GPU";
        Uuid uuid = uuid_of(index);
        for (int i = 0; i < 16; i++)
            name += format(i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid[i]);
        if (entry == format("%d", index) || (entry.size() > 5 && name.rfind(entry, 0) == 0)) return index;
    }
    return -1;
}

std::vector<Device> find_devices() {
    std::vector<Device> found;
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    for (int index = 0; !list && index < settings().devices; index++) found.push_back({index});
    while (list && *list) {
        size_t length = strcspn(list, ",");
        int index = device_named({list, length});
        if (index < 0) break;
        for (const Device& earlier : found)
            if (earlier.index == index) throw Failure{InvalidDevice, {}};
        found.push_back({index});
        list += length + (list[length] == ',');
    }
    if (found.empty()) throw Failure{NoDevice, {}};
    return found;
}

}  // namespace

std::mutex& state_mutex() {
    static std::mutex mutex;
    return mutex;
}

void Context::check() const {
    if (error) throw Failure{error, {}};
}

void Context::fail(Code code, const std::string& where, const std::string& what) {
    report(where, what);
    if (!error) error = code;
}

void initialize() {
    if (!visible_devices) visible_devices = new std::vector<Device>(find_devices());
}

std::vector<Device>& devices() {
    REQUIRE(visible_devices, NotInitialized, "cuInit has not succeeded");
    return *visible_devices;
}

Uuid uuid_of(int device_index) {
    Uuid uuid;
    for (int i = 0; i < 16; i++) uuid[i] = 0x5a + device_index + 37 * i;
    return uuid;
}

Device*& current_device() {
    thread_local Device* current;
    return current;
}

Context& current_context() {
    devices();
    Device* device = current_device();
    REQUIRE(device, InvalidContext, "this thread has no current context");
    REQUIRE(device->primary, ContextIsDestroyed, "the current context has been released");
    return *device->primary;
}

void* fresh_handle() {
    static uintptr_t last = 0x1000;
    return reinterpret_cast<void*>(last += 16);
}

}  // namespace standin

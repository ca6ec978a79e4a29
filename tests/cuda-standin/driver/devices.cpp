// Devices and their primary contexts.
#include <cstdio>

#include "core/counters.h"
#include "core/memory.h"
#include "core/settings.h"
#include "core/streams.h"
#include "core/traps.h"
#include "driver/call.h"

using namespace standin;

static Device& device_at(int ordinal) {
    if (size_t(ordinal) >= devices().size()) throw Failure{InvalidDevice, {}};
    return devices()[ordinal];
}

// By the values of CUdevice_attribute.
static int attribute_of(const Device& device, int attribute) {
    switch (attribute) {
        case 1: case 2: case 3: return 1024;  // Threads in a block, and along x and y
        case 4: return 64;                    // Threads along z
        case 5: return INT32_MAX;             // Blocks along x
        case 6: case 7: return 65535;         // Blocks along y and z
        case 8: return 48 << 10;              // Shared memory of a block
        case 10: return 32;                   // Warp size
        case 16: return 8;                    // Multiprocessors
        case 18: case 20: return 0;           // Integrated; compute mode
        case 33: return device.index + 1;     // PCI bus
        case 34: case 50: return 0;           // PCI device and domain
        case 39: return 2048;                 // Threads on a multiprocessor
        case 41: return 1;                    // Unified addressing
        case 75: return settings().capability / 10;
        case 76: return settings().capability % 10;
    }
    throw Failure{InvalidValue, format("the stand-in lacks attribute %d", attribute)};
}

extern "C" {

int cuInit(unsigned flags) {
    return driver_call(__func__, [&] {
        REQUIRE(!flags, InvalidValue, "the flags must be 0");
        initialize();
        install_traps();
    });
}

int cuDriverGetVersion(int* version) {
    return driver_call(__func__, [&] { output(version) = settings().driver_version; });
}

int cuDeviceGetCount(int* count) {
    return driver_call(__func__, [&] { output(count) = devices().size(); });
}

int cuDeviceGet(int* device, int ordinal) {
    return driver_call(__func__, [&] {
        device_at(ordinal);
        output(device) = ordinal;
    });
}

int cuDeviceGetName(char* name, int size, int device) {
    return driver_call(__func__, [&] {
        device_at(device);
        REQUIRE(size > 0, InvalidValue, "the length is %d", size);
        snprintf(&output(name), size, "CUDA stand-in");
    });
}

int cuDeviceGetUuid_v2(Uuid* uuid, int device) {
    return driver_call(__func__, [&] { output(uuid) = uuid_of(device_at(device).index); });
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    return driver_call(__func__, [&] { output(value) = attribute_of(device_at(device), attribute); });
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
    return driver_call(__func__, [&] {
        device_at(device);
        output(bytes) = settings().memory_bytes;
    });
}

int cuDevicePrimaryCtxRetain(Device** context, int ordinal) {
    return driver_call(__func__, [&] {
        Device& device = device_at(ordinal);
        output(context) = &device;
        if (device.retains++) return;
        device.primary = new Context;
        device.primary->device_index = device.index;
        device.primary->default_stream = new_stream(*device.primary, false);
    });
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    return driver_call(__func__, [&] {
        Device& device = device_at(ordinal);
        REQUIRE(device.retains, InvalidContext, "the context is not retained");
        if (--device.retains) return;
        Context& context = *device.primary;
        device.primary = nullptr;
        wait_for_device(context);
        context.destroyed = true;
        release_all(context);
    });
}

int cuCtxSetCurrent(Device* context) {
    return driver_call(__func__, [&] {
        bool known = !context;
        for (Device& device : devices()) known |= context == &device;
        REQUIRE(known, InvalidContext, "%p is no context", static_cast<void*>(context));
        current_device() = context;
    });
}

int cuCtxGetCurrent(Device** context) {
    return driver_call(__func__, [&] {
        devices();
        output(context) = current_device();
    });
}

// These two are the stand-in's own, for tests.
long long cudaStandinCounter(const char* name) { return read_counter(name, false); }
long long cudaStandinThreadCounter(const char* name) { return read_counter(name, true); }
}

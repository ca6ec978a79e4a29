// Each check runs in a process of its own, so that it can set switches and break its device.
#pragma once
#include <cmath>
#include <string>
#include <vector>

#include "nvidia.h"

// `message` is what the stand-ins must print. If it is empty, they must print nothing.
bool add_check(const char* name, const char* message, void (*body)());
void expect(bool holds, const char* text, const char* file, int line);

#define CATCHES(name, message)                                 \
    static void name();                                        \
    static bool name##_added = add_check(#name, message, name); \
    static void name()
#define CHECK(name) CATCHES(name, "")
#define EXPECT(...) expect(__VA_ARGS__, #__VA_ARGS__, __FILE__, __LINE__)
#define OK(...) expect((__VA_ARGS__) == 0, #__VA_ARGS__, __FILE__, __LINE__)

using Floats = std::vector<float>;

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// A current context, and a stream in it.
struct Gpu {
    CUstream stream;

    explicit Gpu(int ordinal = 0) {
        CUcontext context;
        OK(cuInit(0));
        OK(cuDevicePrimaryCtxRetain(&context, ordinal));
        OK(cuCtxSetCurrent(context));
        OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    }

    template <class T = float>
    T* allocate(size_t count) const {
        CUdeviceptr memory;
        OK(cuMemAlloc_v2(&memory, count * sizeof(T)));
        return reinterpret_cast<T*>(memory);
    }

    template <class T = float>
    T* upload(const std::vector<T>& values) const {
        T* memory = allocate<T>(values.size());
        OK(cuMemcpyHtoDAsync_v2(address(memory), values.data(), values.size() * sizeof(T), stream));
        return memory;
    }

    template <class T>
    std::vector<T> download(const T* memory, size_t count) const {
        std::vector<T> values(count);
        OK(cuMemcpyDtoHAsync_v2(values.data(), address(memory), count * sizeof(T), stream));
        return values;
    }

    int synchronize() const { return cuStreamSynchronize(stream); }
};

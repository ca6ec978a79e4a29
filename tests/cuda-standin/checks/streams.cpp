// Streams, events, contexts and devices.
#include <cstring>
#include <thread>

#include "harness.h"

static CUevent record(CUstream stream) {
    CUevent event;
    OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    OK(cuEventRecord(event, stream));
    return event;
}

static float* pinned_float(float value) {
    void* memory;
    OK(cuMemHostAlloc(&memory, sizeof value, 0));
    return new (memory) float(value);
}

CHECK(an_event_orders_two_streams_only_as_far_as_it_was_recorded) {
    Gpu producer, consumer;
    float* memory = producer.upload({7});
    CUevent written = record(producer.stream);
    OK(cuMemsetD8Async(address(memory), 0, 4, producer.stream));
    OK(cuStreamWaitEvent(consumer.stream, written, 0));
    EXPECT(consumer.download(memory, 1)[0] == 7);
    EXPECT(producer.download(memory, 1)[0] == 0);
}

CHECK(a_missing_stream_wait_gives_nan) {
    Gpu producer, consumer;
    EXPECT(std::isnan(consumer.download(producer.upload({7}), 1)[0]));
}

CHECK(the_default_stream_waits_only_for_blocking_streams) {
    Gpu apart, blocking, by_default;
    OK(cuStreamCreate(&blocking.stream, 0));
    by_default.stream = nullptr;
    EXPECT(by_default.download(blocking.upload({7}), 1)[0] == 7);
    EXPECT(blocking.download(by_default.upload({7}), 1)[0] == 7);
    EXPECT(std::isnan(by_default.download(apart.upload({7}), 1)[0]));
}

CHECK(pinned_memory_is_touched_only_when_the_copy_runs) {
    Gpu gpu;
    float *from = pinned_float(1), *to = pinned_float(0), *memory = gpu.allocate(1);
    OK(cuMemcpyHtoDAsync_v2(address(memory), from, 4, gpu.stream));
    OK(cuMemcpyDtoHAsync_v2(to, address(memory), 4, gpu.stream));
    *from = 2;
    EXPECT(*to == 0);
    OK(gpu.synchronize());
    EXPECT(*to == 2);
}

CHECK(polling_makes_progress) {
    Gpu gpu;
    gpu.upload({1});
    CUevent event = record(gpu.stream);
    gpu.upload({2});
    EXPECT(cuEventQuery(event) == CUDA_ERROR_NOT_READY);
    OK(cuEventQuery(event));
    EXPECT(cuStreamQuery(gpu.stream) == CUDA_ERROR_NOT_READY);
    OK(cuStreamQuery(gpu.stream));
}

CATCHES(a_copy_that_overruns, "overruns its allocation") {
    Gpu gpu;
    float host[3] = {};
    EXPECT(cuMemcpyHtoDAsync_v2(address(gpu.allocate(2)), host, sizeof host, gpu.stream) == CUDA_ERROR_INVALID_VALUE);
}

CATCHES(a_thread_without_a_context, "no current context") {
    Gpu gpu;
    std::thread([&] { EXPECT(gpu.synchronize() == CUDA_ERROR_INVALID_CONTEXT); }).join();
}

CATCHES(a_destroyed_stream, "was destroyed") {
    Gpu gpu;
    OK(cuStreamDestroy_v2(gpu.stream));
    EXPECT(gpu.synchronize() == CUDA_ERROR_INVALID_HANDLE);
}

CHECK(memory_runs_out_and_comes_back) {
    setenv("CUDA_STANDIN_MEMORY_MIB", "1", 1);
    float* all = Gpu().allocate(1 << 18);
    CUdeviceptr more;
    EXPECT(cuMemAlloc_v2(&more, 1) == CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemFree_v2(address(all)));
    OK(cuMemAlloc_v2(&more, 1));
}

CHECK(visible_devices_keep_their_uuids) {
    setenv("CUDA_VISIBLE_DEVICES", "5,GPU-5c81,8,1", 1);
    int count;
    CUuuid first, second;
    OK(cuInit(0));
    OK(cuDeviceGetCount(&count));
    OK(cuDeviceGetUuid_v2(&first, 0));
    OK(cuDeviceGetUuid_v2(&second, 1));
    EXPECT(count == 2 && first.bytes[0] == 0x5a + 5 && second.bytes[0] == 0x5a + 2);
}

CHECK(there_may_be_no_device) {
    setenv("CUDA_STANDIN_DEVICES", "0", 1);
    EXPECT(cuInit(0) == CUDA_ERROR_NO_DEVICE);
}

CHECK(a_library_can_be_left_out) {
    const char* lists_nccl = "\"$WITH_STANDIN\" printenv LD_LIBRARY_PATH | grep -q 'cuda-standin/[0-9a-f]*/nccl'";
    OK(system(lists_nccl));
    setenv("CUDA_STANDIN_WITHOUT", "nccl", 1);
    EXPECT(system(lists_nccl) != 0);
}

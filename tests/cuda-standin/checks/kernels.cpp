// Kernels, right and wrong, and the switches that bear on compiling and launching them.
#include <algorithm>
#include <numeric>

#include "harness.h"

static const char* const kernel_source = R"(
extern "C" __global__ void __launch_bounds__(2 * 128) fill(float* to, int count, float value) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) to[i] = value;
}
extern "C" __global__ void number(float* to) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    to[i] = i;
}
extern "C" __global__ void sum(const float* __restrict__ from, float* to, int reader, bool barrier) {
    __shared__ float of_warp[32];
    float x = from[blockIdx.x * blockDim.x + threadIdx.x];
    for (int distance = 16; distance; distance /= 2) x += __shfl_down_sync(~0u, x, distance);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    if (barrier) __syncthreads();
    if (threadIdx.x != reader) return;
    to[blockIdx.x] = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) to[blockIdx.x] += of_warp[warp];
}
extern "C" __global__ void halves(float* to) {
    unsigned mask = threadIdx.x < 16 ? 0xffffu : 0xffff0000u;
    to[threadIdx.x] = __shfl_sync(mask, threadIdx.x, 3, 16) * 100 + __shfl_xor_sync(~0u, threadIdx.x, 16);
}
extern "C" __global__ void copy4(const float* from, float* to) { *(float4*)to = *(const float4*)from; }
extern "C" __global__ void shared_at(float* to, int i) {
    __shared__ float tile[8];
    *to = tile[i];
}
extern "C" __global__ void half_barrier() { if (threadIdx.x < 32) __syncthreads(); }
extern "C" __global__ void two_barriers() {
    if (threadIdx.x < 32) __syncthreads();
    else __syncthreads();
}
extern "C" __global__ void half_shuffle() {
    if (threadIdx.x < 16) __shfl_xor_sync(~0u, 1.0f, 1);
    __syncthreads();
}
struct Table { float values[1022]; };
extern "C" __global__ void last_of(const __grid_constant__ Table table, float* to) { *to = table.values[1021]; }
extern "C" __global__ void too_many(Table table, float* to, int) {}
)";

static int compile(nvrtcProgram& program, const char* source, const char* option) {
    OK(nvrtcCreateProgram(&program, source, "checks.cu", 0, nullptr, nullptr));
    return nvrtcCompileProgram(program, 1, &option);
}

static std::string image_of(bool cubin, const char* option = "--gpu-architecture=sm_90") {
    nvrtcProgram program;
    size_t size;
    OK(compile(program, kernel_source, option));
    OK((cubin ? nvrtcGetCUBINSize : nvrtcGetPTXSize)(program, &size));
    std::string image(size, 0);
    OK((cubin ? nvrtcGetCUBIN : nvrtcGetPTX)(program, image.data()));
    return image;
}

struct Kernels : Gpu {
    struct Shape {
        unsigned x, y = 1, z = 1;
    };
    CUmodule module;

    Kernels() { OK(cuModuleLoadData(&module, image_of(true).data())); }

    template <class... Arguments>
    int launch(const char* name, Shape grid, Shape block, Arguments... arguments) const {
        CUfunction function;
        OK(cuModuleGetFunction(&function, module, name));
        void* values[] = {&arguments..., nullptr};
        return cuLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, 0, stream, values, nullptr);
    }

    template <class... Arguments>
    int run(const char* name, unsigned threads, Arguments... arguments) const {
        OK(launch(name, {1}, {threads}, arguments...));
        return synchronize();
    }

    Floats sums(int reader, bool barrier) const {
        float* to = allocate(2);
        OK(launch("sum", {2}, {1024}, upload(Floats(2048, 1)), to, reader, barrier));
        return download(to, 2);
    }
};

CHECK(every_thread_of_a_grid_runs) {
    Kernels gpu;
    Floats expected(2 * 3 * 4 * 5 * 3 * 7);
    std::iota(expected.begin(), expected.end(), 0);
    for (int order = 0; order < 2; order++) {
        float* to = gpu.allocate(expected.size());
        OK(gpu.launch("number", {2, 3, 4}, {5, 3, 7}, to));
        EXPECT(gpu.download(to, expected.size()) == expected);
    }
}

CHECK(a_block_sums_with_shuffles_and_a_barrier) {
    Kernels gpu;
    for (int reader : {0, 1023}) EXPECT(gpu.sums(reader, true) == Floats{1024, 1024});
}

CHECK(half_warps_shuffle_apart) {
    Kernels gpu;
    float* to = gpu.allocate(32);
    OK(gpu.run("halves", 32, to));
    Floats got = gpu.download(to, 32);
    for (int lane = 0; lane < 32; lane++) EXPECT(got[lane] == (lane < 16 ? 300 : 1900) + (lane ^ 16));
}

CHECK(a_missing_barrier_gives_nan_whichever_warp_reads) {
    Kernels gpu;
    for (int reader : {0, 500, 1023}) {
        Floats got = gpu.sums(reader, false);
        EXPECT(std::isnan(got[0] + got[1]));
    }
}

CHECK(fresh_memory_is_aligned_nan) {
    Kernels gpu;
    float *fresh = gpu.allocate(3), *to = gpu.upload({0});
    EXPECT(address(fresh) % 256 == 0 && std::isnan(gpu.download(fresh, 3)[2]));
    OK(gpu.run("shared_at", 1, to, 7));
    EXPECT(std::isnan(gpu.download(to, 1)[0]));
}

CATCHES(an_overrun_into_a_guard_page, "offset 256 of an allocation of 256 bytes") {
    Kernels gpu;
    EXPECT(gpu.run("fill", 128, gpu.allocate(64), 65, 1.0f) == CUDA_ERROR_ILLEGAL_ADDRESS);
    CUdeviceptr memory;
    EXPECT(cuMemAlloc_v2(&memory, 4) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CATCHES(an_overrun_within_the_alignment, "past the end of an allocation of 40 bytes") {
    Kernels gpu;
    EXPECT(gpu.run("fill", 32, gpu.allocate(10), 11, 1.0f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CATCHES(an_overrun_of_shared_memory, "index 8 is outside its array") {
    Kernels gpu;
    EXPECT(gpu.run("shared_at", 1, gpu.allocate(1), 8) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CATCHES(a_use_after_free, "freed") {
    Kernels gpu;
    float* freed = gpu.allocate(8);
    OK(cuMemFree_v2(address(freed)));
    EXPECT(gpu.run("fill", 8, freed, 8, 1.0f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CATCHES(a_host_pointer_as_an_argument, "not device memory") {
    float host;
    EXPECT(Kernels().run("fill", 1, &host, 1, 1.0f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CATCHES(a_misaligned_vector, "misaligned") {
    Kernels gpu;
    float* memory = gpu.allocate(16);
    OK(gpu.run("copy4", 1, memory + 4, memory + 12));
    EXPECT(gpu.run("copy4", 1, memory + 2, memory + 12) == CUDA_ERROR_MISALIGNED_ADDRESS);
}

CATCHES(a_barrier_that_some_threads_skip, "only 32 of 64") {
    EXPECT(Kernels().run("half_barrier", 64) == CUDA_ERROR_ILLEGAL_INSTRUCTION);
}

CATCHES(threads_at_different_barriers, "threads wait at lines") {
    EXPECT(Kernels().run("two_barriers", 64) == CUDA_ERROR_ILLEGAL_INSTRUCTION);
}

CATCHES(a_shuffle_that_some_lanes_skip, "divergent shuffle") {
    EXPECT(Kernels().run("half_shuffle", 32) == CUDA_ERROR_ILLEGAL_INSTRUCTION);
}

CATCHES(launches_beyond_the_limits, "launch bounds of 256") {
    Kernels gpu;
    float* to = gpu.allocate(1);
    using Shape = Kernels::Shape;
    for (Shape grid : {Shape{0}, Shape{1, 65536}, Shape{1, 1, 65536}})
        EXPECT(gpu.launch("number", grid, {1}, to) == CUDA_ERROR_INVALID_VALUE);
    for (Shape block : {Shape{0}, Shape{1025}, Shape{64, 32}, Shape{1, 1, 65}})
        EXPECT(gpu.launch("number", {1}, block, to) == CUDA_ERROR_INVALID_VALUE);
    EXPECT(gpu.launch("fill", {1}, {257}, to, 1, 1.0f) == CUDA_ERROR_INVALID_VALUE);
    OK(gpu.launch("fill", {66001}, {256}, to, 1, 1.0f));
    OK(gpu.synchronize());
}

CATCHES(parameters_beyond_4_kib, "4100 bytes") {
    Kernels gpu;
    struct { float values[1022]; } table = {};
    table.values[1021] = 5;
    float* to = gpu.allocate(1);
    OK(gpu.run("last_of", 1, table, to));
    EXPECT(gpu.download(to, 1)[0] == 5);
    EXPECT(gpu.launch("too_many", {1}, {1}, table, to, 0) == CUDA_ERROR_INVALID_VALUE);
}

CATCHES(the_device_fails_when_asked, "CUDA_STANDIN_FAIL_AFTER") {
    setenv("CUDA_STANDIN_FAIL_AFTER", "2", 1);
    Kernels gpu;
    float* to = gpu.allocate(1);
    for (int i = 0; i < 2; i++) OK(gpu.run("number", 1, to));
    EXPECT(gpu.run("number", 1, to) == CUDA_ERROR_LAUNCH_FAILED);
    EXPECT(gpu.synchronize() == CUDA_ERROR_LAUNCH_FAILED);
}

CHECK(an_old_driver_takes_a_cubin_but_no_new_ptx) {
    setenv("CUDA_STANDIN_DRIVER", "12.2", 1);
    setenv("CUDA_STANDIN_NVRTC", "12.9", 1);
    Kernels gpu;
    EXPECT(cuModuleLoadData(&gpu.module, image_of(false).data()) == CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
}

CHECK(an_image_must_be_whole_and_fit_the_card) {
    Kernels gpu;
    EXPECT(cuModuleLoadData(&gpu.module, image_of(true, "-arch=sm_80").data()) == CUDA_ERROR_NO_BINARY_FOR_GPU);
    OK(cuModuleLoadData(&gpu.module, image_of(false, "-arch=compute_80").data()));
    EXPECT(cuModuleLoadData(&gpu.module, image_of(true).substr(0, 200).data()) == CUDA_ERROR_INVALID_IMAGE);
}

CHECK(nvrtc_refuses_bad_source_and_old_cards) {
    nvrtcProgram program;
    EXPECT(compile(program, "float x = INFINITY;", "-arch=sm_90") == NVRTC_ERROR_COMPILATION);
    EXPECT(compile(program, kernel_source, "-arch=sm_70") == NVRTC_ERROR_INVALID_OPTION);
}

CHECK(counters_count) {
    Kernels gpu;
    OK(gpu.run("number", 1, gpu.allocate(1)));
    for (const char* name : {"host_waits", "allocations", "launches", "compiles", "module_loads"})
        EXPECT(cudaStandinCounter(name) == 1 && cudaStandinThreadCounter(name) == 1);
}

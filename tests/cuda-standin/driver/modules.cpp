// Modules and launches.
#include <dlfcn.h>

#include <cstring>

#include "core/compiler.h"
#include "core/counters.h"
#include "core/fibers.h"
#include "core/image.h"
#include "core/memory.h"
#include "core/settings.h"
#include "core/shared_memory.h"
#include "core/streams.h"
#include "driver/call.h"

using namespace standin;

namespace {

struct LoadedModule {
    Context* context;
    const Module* code;
    std::map<const Kernel*, void*> function_handles;
};

struct Function {
    Context* context;
    const Module* module;
    const Kernel* kernel;
    unsigned launches = 0, allowed_shared_bytes = 48 << 10;
};

Handles<LoadedModule> modules("module");
Handles<Function> functions("function");

void check_runs_here(const Image& image) {
    int capability = settings().capability;
    if (!image.is_cubin && image.nvrtc_version > settings().driver_version) throw Failure{UnsupportedPtxVersion, {}};
    if (image.architecture > capability || (image.is_cubin && image.architecture / 10 != capability / 10))
        throw Failure{image.is_cubin ? NoBinaryForGpu : InvalidPtx, {}};
}

const Module* load_code(const std::string& source) {
    Unlocked unlocked;
    Compiled compiled = compile_module(source);
    if (compiled.path.empty()) throw Failure{InvalidImage, compiled.log};
    void* library = dlopen(compiled.path.c_str(), RTLD_NOW);
    REQUIRE(library, InvalidImage, "%s", dlerror());
    return static_cast<const Module*>(dlsym(library, "standin_module"));
}

void check_shape(const Kernel& kernel, uint3 grid, uint3 block) {
    REQUIRE(grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, InvalidValue,
            "%s: a grid of %u x %u x %u is out of range", kernel.name, grid.x, grid.y, grid.z);
    uint64_t threads = uint64_t(block.x) * block.y * block.z;
    REQUIRE(threads && threads <= 1024 && block.x <= 1024 && block.y <= 1024 && block.z <= 64, InvalidValue,
            "%s: a block of %u x %u x %u is out of range", kernel.name, block.x, block.y, block.z);
    REQUIRE(threads <= kernel.max_threads, InvalidValue, "%s: %lu threads exceed its launch bounds of %u",
            kernel.name, threads, kernel.max_threads);
}

// A launch's arguments, copied when it is enqueued.
class Arguments {
public:
    Arguments(const Kernel& kernel, void** values) {
        std::vector<size_t> offsets;
        size_t size = 0;
        for (const Parameter* parameter = kernel.parameters; parameter->size; parameter++) {
            offsets.push_back((size + parameter->alignment - 1) / parameter->alignment * parameter->alignment);
            size = offsets.back() + parameter->size;
        }
        REQUIRE(size <= 4096, InvalidValue, "%s: %zu bytes of parameters exceed 4 KiB", kernel.name, size);
        storage.resize(size / sizeof(Chunk) + 1);
        for (size_t i = 0; i < offsets.size(); i++) {
            REQUIRE(values && values[i], InvalidValue, "%s: argument %zu is missing", kernel.name, i);
            char* place = reinterpret_cast<char*>(storage.data()) + offsets[i];
            addresses.push_back(memcpy(place, values[i], kernel.parameters[i].size));
            if (kernel.parameters[i].is_pointer) pointers.push_back(*static_cast<void**>(addresses.back()));
        }
    }

    std::vector<void*> addresses;
    std::vector<const void*> pointers;

private:
    struct alignas(64) Chunk {
        char bytes[64];
    };
    std::vector<Chunk> storage;
};

// Here a kernel could read the host's memory or another device's, which a GPU cannot.
void check_reachable(const Context& context, const void* pointer) {
    bool is_null_with_offset = uintptr_t(pointer) <= UINT32_MAX;
    REQUIRE(is_null_with_offset || in_arena(pointer), IllegalAddress, "the argument %p is not device memory", pointer);
    if (allocation_at(pointer)) require_device_range(context, pointer, 1, "an argument");
}

// What a block may ask for, from "Technical Specifications per Compute Capability" in CUDA's guide.
size_t shared_memory_limit() {
    switch (settings().capability) {
        case 70: case 72: return 96 << 10;
        case 75: return 64 << 10;
        case 80: case 87: return 163 << 10;
        case 90: case 100: case 103: return most_shared_bytes;
        default: return 99 << 10;
    }
}

bool is_chosen_to_fail(const Context& context) {
    return settings().fail_device < 0 || settings().fail_device == context.device_index;
}

bool hangs(const Context& context) {
    return context.launches == settings().hang_after_launches && is_chosen_to_fail(context);
}

void fail_if_asked(Context& context) {
    REQUIRE(context.launches++ != settings().fail_after_launches || !is_chosen_to_fail(context), LaunchFailed,
            "failing, as CUDA_STANDIN_FAIL_AFTER asks");
}

}  // namespace

extern "C" {

int cuModuleLoadData(void** module, const char* bytes) {
    return context_call(__func__, [&](Context& context) {
        REQUIRE(bytes, InvalidValue, "the image is null");
        Image image = decode(bytes);
        check_runs_here(image);
        count(Counter::ModuleLoads);
        const Module* code = load_code(image.source);
        output(module) = modules.add(std::make_shared<LoadedModule>(LoadedModule{&context, code, {}}));
    });
}

int cuModuleUnload(void* handle) {
    return context_call(__func__, [&](Context&) {
        auto module = modules.take(handle);
        for (auto [kernel, function] : module->function_handles) functions.take(function);
    });
}

int cuModuleGetFunction(void** function, void* handle, const char* name) {
    return context_call(__func__, [&](Context&) {
        auto module = modules.get(handle);
        REQUIRE(name, InvalidValue, "the name is null");
        const Kernel* kernel = module->code->kernels;
        while (kernel->name && strcmp(kernel->name, name)) kernel++;
        REQUIRE(kernel->name, NotFound, "no line starts with `extern \"C\" __global__ void %s`", name);
        void*& known = module->function_handles[kernel];
        if (!known) known = functions.add(std::make_shared<Function>(Function{module->context, module->code, kernel}));
        output(function) = known;
    });
}

int cuFuncSetAttribute(void* handle, int attribute, int value) {
    return context_call(__func__, [&](Context&) {
        constexpr int max_dynamic_shared_size_bytes = 8;
        REQUIRE(attribute == max_dynamic_shared_size_bytes, NotSupported, "the stand-in lacks attribute %d", attribute);
        REQUIRE(size_t(value) <= shared_memory_limit(), InvalidValue, "%d bytes of shared memory are too many", value);
        functions.get(handle)->allowed_shared_bytes = value;
    });
}

int cuLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** values, void** extra) {
    return context_call(__func__, [&](Context& context) {
        auto function = functions.get(handle);
        const Kernel& kernel = *function->kernel;
        REQUIRE(function->context == &context, InvalidHandle, "%s was loaded on another device", kernel.name);
        REQUIRE(!extra, NotSupported, "the stand-in lacks `extra`");
        REQUIRE(shared_bytes <= function->allowed_shared_bytes, InvalidValue,
                "%s: %u bytes of shared memory need cuFuncSetAttribute", kernel.name, shared_bytes);
        uint3 grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
        check_shape(kernel, grid, block);
        auto arguments = std::make_shared<Arguments>(kernel, values);
        bool backwards = function->launches++ % 2 == 1;
        Launch launch{function->module, &kernel, grid, block, shared_bytes, arguments->addresses.data(), backwards};
        std::string name = std::string("kernel ") + kernel.name;
        enqueue(stream_in(context, stream), name, [&context, arguments, launch, name] {
            if (hangs(context)) return false;
            fail_if_asked(context);
            for (const void* pointer : arguments->pointers) check_reachable(context, pointer);
            run_grid(launch);
            for (const void* pointer : arguments->pointers)
                if (const Allocation* allocation = allocation_at(pointer)) check_margins(*allocation, name);
            return true;
        });
        count(Counter::Launches);
    });
}
}

// cuBLAS's functions.
#include <cstring>

#include "core/counters.h"
#include "core/memory.h"
#include "core/streams.h"
#include "cublas/rules.h"

using namespace standin;

namespace {

// The values of cublasStatus_t.
enum BlasStatus { BlasOk = 0, BlasNotInitialized = 1, BlasInvalidValue = 7, BlasExecutionFailed = 13, BlasNotSupported = 15 };

constexpr int blas_version[] = {13, 0, 0};

struct Blas {
    Context* context;
    void* stream = nullptr;
    int math_mode = 0;
    void* workspace = nullptr;
    size_t workspace_size = 0;
};

Handles<Blas> blas_handles("cuBLAS handle");

int blas_call(const char* name, const std::function<void()>& body) {
    Locked locked;
    try {
        body();
        return BlasOk;
    } catch (const Failure& failure) {
        report(name, failure.misuse);
        if (failure.code == InvalidValue) return BlasInvalidValue;
        if (failure.code == NotSupported) return BlasNotSupported;
        return failure.misuse.empty() ? BlasExecutionFailed : BlasNotInitialized;
    }
}

// `find_batch` is called when the product runs, as pointer arrays are read only then.
using FindBatch = std::function<std::vector<Operands>(const Context&, const Gemm&)>;

int enqueue_gemm(const char* name, void* handle, const GemmArguments& arguments, bool check_now, FindBatch find_batch) {
    return blas_call(name, [&] {
        Blas blas = *blas_handles.get(handle);
        Context& context = current_context();
        REQUIRE(blas.context == &context, InvalidContext, "the handle belongs to another device than the current one");
        context.check();
        Gemm gemm = plan_gemm(arguments, blas.math_mode);
        if (!gemm.c.bytes() || !arguments.batch_count) return;
        if (check_now) check_operands(context, gemm, find_batch(context, gemm));
        count(Counter::Gemms);
        enqueue(stream_in(context, blas.stream), name, [=, &context] {
            std::vector<Operands> batch = find_batch(context, gemm);
            check_operands(context, gemm, batch);
            // cuBLAS may write to its workspace at any time, so nothing else can live there.
            require_device_range(context, blas.workspace, blas.workspace_size, "the workspace");
            if (blas.workspace_size) memset(blas.workspace, 0xff, std::min<size_t>(blas.workspace_size, 4096));
            for (const auto& [a, b, c] : batch) multiply(gemm, a, b, c);
            return true;
        });
    });
}

FindBatch strided(Operands first, long long stride_a, long long stride_b, long long stride_c, int count) {
    return [=](const Context&, const Gemm& gemm) {
        std::vector<Operands> batch;
        for (long i = 0; i < count; i++)
            batch.push_back({first.a + i * stride_a * long(gemm.a.element_size()),
                             first.b + i * stride_b * long(gemm.b.element_size()),
                             first.c + i * stride_c * long(gemm.c.element_size())});
        return batch;
    };
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** handle) {
    return blas_call(__func__, [&] {
        REQUIRE(handle, InvalidValue, "the place for the handle is null");
        current_context().check();
        *handle = blas_handles.add(std::make_shared<Blas>(Blas{&current_context()}));
    });
}

int cublasDestroy_v2(void* handle) {
    return blas_call(__func__, [&] {
        count(Counter::HostWaits);
        wait_for_device(*blas_handles.take(handle)->context);
    });
}

int cublasGetVersion_v2(void*, int* version) {
    if (!version) return BlasInvalidValue;
    *version = blas_version[0] * 10000 + blas_version[1] * 100 + blas_version[2];
    return BlasOk;
}

int cublasGetProperty(unsigned property, int* value) {
    if (property > 2 || !value) return BlasInvalidValue;
    *value = blas_version[property];
    return BlasOk;
}

const char* cublasGetStatusString(int status) {
    switch (status) {
        case BlasOk: return "success";
        case BlasNotInitialized: return "the library was not initialized";
        case BlasInvalidValue: return "an unsupported value or parameter was passed to the function";
        case BlasExecutionFailed: return "the function failed to launch on the GPU";
        case BlasNotSupported: return "the requested functionality is not supported";
        default: return "<unknown>";
    }
}

int cublasSetStream_v2(void* handle, void* stream) {
    return blas_call(__func__, [&] {
        auto blas = blas_handles.get(handle);
        stream_in(*blas->context, stream);
        blas->stream = stream;
        blas->workspace_size = 0;  // As documented, this returns to the default workspace.
    });
}

int cublasSetWorkspace_v2(void* handle, void* workspace, size_t size) {
    return blas_call(__func__, [&] {
        auto blas = blas_handles.get(handle);
        REQUIRE(uintptr_t(workspace) % 256 == 0, InvalidValue, "the workspace is not aligned to 256 bytes");
        require_device_range(*blas->context, workspace, size, "the workspace");
        blas->workspace = workspace;
        blas->workspace_size = size;
    });
}

int cublasSetMathMode(void* handle, unsigned mode) {
    return blas_call(__func__, [&] {
        constexpr unsigned no_reduced_precision_reduction = 16;
        REQUIRE((mode & ~no_reduced_precision_reduction) <= 3, InvalidValue, "unknown mode %u", mode);
        blas_handles.get(handle)->math_mode = mode;
    });
}

int cublasGemmEx(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha, const char* a, int type_a,
                 int lda, const char* b, int type_b, int ldb, const float* beta, char* c, int type_c, int ldc,
                 int compute, int algorithm) {
    GemmArguments given{op_a, op_b, m, n, k, alpha, beta, type_a, lda, type_b, ldb, type_c, ldc, 1, compute, algorithm};
    return enqueue_gemm(__func__, handle, given, true, strided({a, b, c}, 0, 0, 0, 1));
}

int cublasGemmStridedBatchedEx(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                               const char* a, int type_a, int lda, long long stride_a, const char* b, int type_b,
                               int ldb, long long stride_b, const float* beta, char* c, int type_c, int ldc,
                               long long stride_c, int count, int compute, int algorithm) {
    GemmArguments given{op_a, op_b, m, n, k, alpha, beta, type_a, lda, type_b, ldb, type_c, ldc, count, compute, algorithm};
    return enqueue_gemm(__func__, handle, given, true, strided({a, b, c}, stride_a, stride_b, stride_c, count));
}

int cublasGemmBatchedEx(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                        const char* const* a, int type_a, int lda, const char* const* b, int type_b, int ldb,
                        const float* beta, char* const* c, int type_c, int ldc, int count, int compute, int algorithm) {
    GemmArguments given{op_a, op_b, m, n, k, alpha, beta, type_a, lda, type_b, ldb, type_c, ldc, count, compute, algorithm};
    return enqueue_gemm(__func__, handle, given, false, [=](const Context& context, const Gemm& gemm) {
        for (const char* const* array : {a, b, const_cast<const char* const*>(c)}) {
            require_device_range(context, array, count * sizeof *array, "an array of pointers");
            REQUIRE(uintptr_t(array) % sizeof *array == 0, MisalignedAddress, "an array of pointers is misaligned");
        }
        std::vector<Operands> batch;
        for (int i = 0; i < count; i++) batch.push_back({a[i], b[i], c[i]});
        check_array_alignment(gemm, batch);
        return batch;
    });
}
}

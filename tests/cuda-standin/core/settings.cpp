#include "core/settings.h"

#include <cstdio>
#include <cstdlib>

#include "core/errors.h"

namespace standin {
namespace {

[[noreturn]] void reject_setting(const char* name, const char* wanted) {
    report(name, format("'%s' is not %s", getenv(name), wanted));
    _Exit(2);
}

long number_setting(const char* name, long otherwise) {
    const char* text = getenv(name);
    if (!text) return otherwise;
    char* end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0) reject_setting(name, "a whole number");
    return value;
}

// MAJOR.MINOR, in tenths.
int version_setting(const char* name, int otherwise) {
    const char* text = getenv(name);
    if (!text) return otherwise;
    unsigned major, minor;
    char rest;
    if (sscanf(text, "%3u.%1u%c", &major, &minor, &rest) != 2) reject_setting(name, "like 12.4");
    return major * 10 + minor;
}

int cuda_version(int tenths) { return tenths / 10 * 1000 + tenths % 10 * 10; }

}  // namespace

const Settings& settings() {
    static const Settings read = {
        int(number_setting("CUDA_STANDIN_DEVICES", 8)),
        size_t(number_setting("CUDA_STANDIN_MEMORY_MIB", 8192)) << 20,
        cuda_version(version_setting("CUDA_STANDIN_DRIVER", 130)),
        cuda_version(version_setting("CUDA_STANDIN_NVRTC", 130)),
        version_setting("CUDA_STANDIN_CAPABILITY", 90),
        number_setting("CUDA_STANDIN_FAIL_AFTER", -1),
        number_setting("CUDA_STANDIN_HANG_AFTER", -1),
        int(number_setting("CUDA_STANDIN_FAIL_DEVICE", -1)),
        number_setting("CUDA_STANDIN_SILENT_LOSS", 0) != 0,
        int(number_setting("CUDA_STANDIN_NCCL_VERSION", 22707)),
    };
    return read;
}

}  // namespace standin

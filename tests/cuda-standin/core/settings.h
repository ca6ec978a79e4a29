// The switches of README.md, read once from the environment.
#pragma once
#include <cstddef>

namespace standin {

struct Settings {
    int devices;
    size_t memory_bytes;
    int driver_version;  // 13.0 is 13000.
    int nvrtc_version;
    int capability;            // 9.0 is 90.
    long fail_after_launches;  // Negative for never.
    long hang_after_launches;  // The same.
    int fail_device;           // Negative for all.
    bool silent_loss;
    int nccl_version;  // 2.27.7 is 22707.
};

const Settings& settings();

}  // namespace standin

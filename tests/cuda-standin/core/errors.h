// How a call fails. Each library turns a `Failure` into its own status at its boundary.
#pragma once
#include <string>

namespace standin {

// The values of CUresult.
enum Code {
    Success = 0,
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidImage = 200,
    InvalidContext = 201,
    NoBinaryForGpu = 209,
    InvalidPtx = 218,
    UnsupportedPtxVersion = 222,
    InvalidHandle = 400,
    NotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
    ContextIsDestroyed = 709,
    IllegalInstruction = 715,
    MisalignedAddress = 716,
    LaunchFailed = 719,
    NotSupported = 801,
};

struct Failure {
    Code code;
    std::string misuse;  // Empty where a correct program can fail this way too.
};

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
void report(const std::string& where, const std::string& what);

}  // namespace standin

#define REQUIRE(condition, code, ...)                                                \
    do {                                                                             \
        if (!(condition)) throw standin::Failure{code, standin::format(__VA_ARGS__)}; \
    } while (false)

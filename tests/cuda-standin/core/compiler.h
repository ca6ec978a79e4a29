// Compiles CUDA source with g++ into a shared object, cached on disk by content.
#pragma once
#include <cstdint>
#include <string>

namespace standin {

struct Compiled {
    std::string path;  // Empty if it did not compile.
    std::string log;
};

Compiled compile_module(const std::string& source);
uint64_t hash_of(const std::string& text);

}  // namespace standin

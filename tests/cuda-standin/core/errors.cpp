#include "core/errors.h"

#include <cstdarg>
#include <cstdio>

namespace standin {

std::string format(const char* pattern, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

void report(const std::string& where, const std::string& what) {
    if (!what.empty()) fprintf(stderr, "cuda-standin: %s: %s\n", where.c_str(), what.c_str());
}

}  // namespace standin

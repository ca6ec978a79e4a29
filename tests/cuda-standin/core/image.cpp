#include "core/image.h"

#include <cstdio>
#include <cstring>

#include "core/compiler.h"
#include "core/errors.h"

namespace standin {

std::string encode(const Image& image) {
    return format("// cuda-standin %s %d %d %zu %lx\n", image.is_cubin ? "cubin" : "ptx", image.architecture,
                  image.nvrtc_version, image.source.size(), hash_of(image.source)) +
           image.source;
}

Image decode(const char* bytes) {
    const Failure damaged{InvalidImage, {}};
    std::string header(bytes, strnlen(bytes, 100));
    Image image{};
    char kind[8];
    size_t size, header_size = header.find('\n');
    uint64_t hash;
    if (header_size == header.npos || sscanf(header.c_str(), "// cuda-standin %7s %d %d %zu %lx", kind,
                                             &image.architecture, &image.nvrtc_version, &size, &hash) != 5)
        throw damaged;
    const char* source = bytes + header_size + 1;
    image.is_cubin = !strcmp(kind, "cubin");
    image.source.assign(source, strnlen(source, size));
    if (hash_of(image.source) != hash) throw damaged;
    return image;
}

}  // namespace standin

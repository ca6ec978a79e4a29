// A stand-in cubin or PTX: a line of text, and then the source. No real driver would load it.
#pragma once
#include <string>

namespace standin {

struct Image {
    bool is_cubin;
    int architecture;  // sm_90 is 90.
    int nvrtc_version;
    std::string source;
};

std::string encode(const Image& image);
// Throws if the bytes are damaged, or are no stand-in image.
Image decode(const char* bytes);

}  // namespace standin

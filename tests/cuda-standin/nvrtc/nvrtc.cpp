// NVRTC: checks the options, has g++ compile the source, and returns the source as the image.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "core/compiler.h"
#include "core/counters.h"
#include "core/image.h"
#include "core/settings.h"

using namespace standin;

namespace {

// The values of nvrtcResult.
enum Status { Ok = 0, InvalidInput = 3, InvalidProgram = 4, InvalidOption = 5, Compilation = 6 };

struct Program {
    std::string source, log, ptx, cubin;
};

struct Options {
    int architecture = settings().nvrtc_version >= 13000 ? 75 : 52;
    bool wants_cubin = false;
    std::string defines;
};

std::vector<int> architectures() {
    int version = settings().nvrtc_version;
    std::vector<int> all = {75, 80, 86, 87, 89, 90};
    if (version < 13000) all.insert(all.begin(), {50, 52, 53, 60, 61, 62, 70, 72});
    if (version >= 12080) all.insert(all.end(), {100, 120});
    if (version >= 12090) all.insert(all.end(), {103, 121});
    std::sort(all.begin(), all.end());
    return all;
}

bool read_option(const std::string& option, Options& options) {
    size_t equals = option.find('=');
    std::string name = option.substr(0, equals), value = equals == option.npos ? "" : option.substr(equals + 1);
    if (name == "--gpu-architecture" || name == "-arch") {
        options.wants_cubin = sscanf(value.c_str(), "sm_%d", &options.architecture) == 1;
        if (!options.wants_cubin && sscanf(value.c_str(), "compute_%d", &options.architecture) != 1) return false;
        std::vector<int> known = architectures();
        return std::count(known.begin(), known.end(), options.architecture);
    }
    if (name == "--define-macro") return read_option("-D" + value, options);
    if (name.rfind("-D", 0) == 0) {
        options.defines += "#define " + name.substr(2) + " " + (equals == option.npos ? "1" : value) + "\n#line 1\n";
        return true;
    }
    for (std::string ignored : {"std", "fmad", "ftz", "prec-div", "prec-sqrt", "use_fast_math", "restrict", "dopt",
                                "lineinfo", "generate-line-info", "maxrregcount", "ptxas-options", "Xptxas", "minimal",
                                "extra-device-vectorization", "default-device", "device-as-default-execution-space"})
        if (name == "-" + ignored || name == "--" + ignored) return true;
    return false;
}

// With CUDA_STANDIN_PLANT as `right=>wrong`, the first of the former in a source becomes the latter.
std::string with_planted_fault(std::string source) {
    const char* given = getenv("CUDA_STANDIN_PLANT");
    std::string plant = given ? given : "";
    size_t arrow = plant.find("=>");
    size_t at = arrow == plant.npos ? source.npos : source.find(plant.substr(0, arrow));
    return at == source.npos ? source : source.replace(at, arrow, plant.substr(arrow + 2));
}

// An image that was not made has size 0, but the log always has its terminator.
int give_size(const Program* program, std::string Program::*text, size_t* size) {
    if (!program) return InvalidProgram;
    if (!size) return InvalidInput;
    *size = (program->*text).empty() && text != &Program::log ? 0 : (program->*text).size() + 1;
    return Ok;
}

int give_text(const Program* program, std::string Program::*text, char* bytes) {
    size_t size;
    if (int status = give_size(program, text, &size)) return status;
    if (!bytes) return InvalidInput;
    memcpy(bytes, (program->*text).c_str(), size);
    return Ok;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
    if (!major || !minor) return InvalidInput;
    *major = settings().nvrtc_version / 1000;
    *minor = settings().nvrtc_version % 1000 / 10;
    return Ok;
}

const char* nvrtcGetErrorString(int status) {
    switch (status) {
        case Ok: return "NVRTC_SUCCESS";
        case InvalidInput: return "NVRTC_ERROR_INVALID_INPUT";
        case InvalidProgram: return "NVRTC_ERROR_INVALID_PROGRAM";
        case InvalidOption: return "NVRTC_ERROR_INVALID_OPTION";
        case Compilation: return "NVRTC_ERROR_COMPILATION";
        default: return "NVRTC_ERROR unknown";
    }
}

int nvrtcGetNumSupportedArchs(int* count) {
    if (!count) return InvalidInput;
    *count = architectures().size();
    return Ok;
}

int nvrtcGetSupportedArchs(int* list) {
    if (!list) return InvalidInput;
    for (int architecture : architectures()) *list++ = architecture;
    return Ok;
}

int nvrtcCreateProgram(Program** program, const char* source, const char*, int header_count, const char* const*,
                       const char* const*) {
    if (!program) return InvalidProgram;
    if (!source || header_count) return InvalidInput;
    *program = new Program{source, "", "", ""};
    return Ok;
}

int nvrtcDestroyProgram(Program** program) {
    if (!program || !*program) return InvalidProgram;
    delete *program;
    *program = nullptr;
    return Ok;
}

int nvrtcCompileProgram(Program* program, int option_count, const char* const* given) {
    if (!program) return InvalidProgram;
    if (option_count < 0 || (option_count && !given)) return InvalidInput;
    *program = {program->source, "", "", ""};
    Options options;
    for (int i = 0; i < option_count; i++) {
        if (read_option(given[i], options)) continue;
        program->log = std::string("nvrtc: error: invalid or unrecognized option ") + given[i] + "\n";
        return InvalidOption;
    }
    count(Counter::Compiles);
    Image image{false, options.architecture, settings().nvrtc_version, options.defines + with_planted_fault(program->source)};
    Compiled compiled = compile_module(image.source);
    program->log = compiled.log;
    if (compiled.path.empty()) return Compilation;
    program->ptx = encode(image);
    image.is_cubin = true;
    if (options.wants_cubin) program->cubin = encode(image);
    return Ok;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) { return give_size(program, &Program::log, size); }
int nvrtcGetProgramLog(Program* program, char* log) { return give_text(program, &Program::log, log); }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return give_size(program, &Program::cubin, size); }
int nvrtcGetCUBIN(Program* program, char* cubin) { return give_text(program, &Program::cubin, cubin); }
int nvrtcGetPTXSize(Program* program, size_t* size) { return give_size(program, &Program::ptx, size); }
int nvrtcGetPTX(Program* program, char* ptx) { return give_text(program, &Program::ptx, ptx); }
}

#include "core/compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>

#include "core/errors.h"

namespace standin {
namespace {

constexpr auto nowhere = std::string::npos;
const char* const blanks = " \t\r\n";
const char* const name_characters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";

// Skips blanks, and then `word` if it comes next.
bool skip_word(const std::string& source, size_t& at, const std::string& word) {
    at = std::min(source.find_first_not_of(blanks, at), source.size());
    if (source.compare(at, word.size(), word)) return false;
    at += word.size();
    return true;
}

// ", N" for a `__launch_bounds__(N)` that comes next.
std::string take_launch_bounds(const std::string& source, size_t& at) {
    if (!skip_word(source, at, "__launch_bounds__") || !skip_word(source, at, "(")) return "";
    size_t begin = at;
    for (int depth = 1; depth && at < source.size(); at++) depth += (source[at] == '(') - (source[at] == ')');
    return ", " + source.substr(begin, at - 1 - begin);
}

std::string kernel_table(const std::string& source) {
    const std::string opening = "\nextern \"C\" __global__";
    std::string rows;
    for (size_t at = 0; (at = source.find(opening, at)) != nowhere;) {
        at += opening.size();
        std::string bounds = take_launch_bounds(source, at);
        skip_word(source, at, "void");
        bounds += take_launch_bounds(source, at);
        skip_word(source, at, "");
        std::string name = source.substr(at, source.find_first_not_of(name_characters, at) - at);
        rows += "    standin::Entry<" + name + ">::describe(\"" + name + "\"" + bounds + "),\n";
    }
    return "\nstatic constexpr standin::Kernel standin_kernels[] = {\n" + rows + "    {}};\n" +
           "extern \"C\" __attribute__((visibility(\"default\")))\n"
           "const standin::Module standin_module = {standin_kernels, __bss_start, _end};\n";
}

// A `__grid_constant__` parameter becomes a reference, which spares each thread a copy.
std::string translate(std::string source) {
    for (size_t at = 0; (at = source.find("__grid_constant__", at)) != nowhere; at++) {
        size_t line = source.rfind('\n', at) + 1, end = source.find_first_of(",)", at);
        if (end == nowhere || source.find("//", line) < at) continue;
        size_t name_end = source.find_last_not_of(blanks, end - 1);
        source.insert(source.find_last_not_of(name_characters, name_end) + 1, "&");
    }
    // Dynamic shared memory is one array of the stand-in's, under any name.
    for (size_t at; (at = source.find("extern __shared__")) != nowhere;) {
        source.insert(source.find(';', at), " asm(\"standin_shared_memory\")");
        source.replace(at, sizeof "extern __shared__" - 1, "extern __attribute__((visibility(\"default\")))");
    }
    for (size_t at; (at = source.find("static __shared__")) != nowhere;) source.erase(at, sizeof "static");
    return "#include \"kernel/prelude.h\"\n#line 1 \"program.cu\"\n" + source + kernel_table("\n" + source);
}

std::string build_folder() {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(build_folder), &library);
    std::string path = library.dli_fname;
    return path.substr(0, path.rfind('/'));
}

std::string shell_word(const std::string& text) {
    std::string quoted = "'";
    for (char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
    return quoted + "'";
}

std::string compiler_flags() {
    std::string flags =
        "-std=c++17 -O1 -fexpensive-optimizations -finline-small-functions -pipe -shared -fPIC -nostdlib -nostdinc"
        " -fvisibility=hidden -fno-gnu-unique -fno-exceptions -fno-strict-aliasing -fno-math-errno -fwrapv"
        " -fsanitize=alignment,bounds-strict -fno-sanitize-recover=all -Werror=return-type -Wl,-z,defs";
    // NVRTC fuses multiplies and adds too.
    if (__builtin_cpu_supports("fma")) flags += " -mfma -ffp-contract=fast";
    return flags;
}

bool write_and_run(int file, const std::string& text, const std::string& command, std::string& log) {
    if (ftruncate(file, 0) || write(file, text.data(), text.size()) != ssize_t(text.size())) return false;
    FILE* output = popen(command.c_str(), "re");
    if (!output) return false;
    char chunk[4096];
    while (size_t size = fread(chunk, 1, sizeof chunk, output)) log.append(chunk, size);
    return pclose(output) == 0;
}

}  // namespace

uint64_t hash_of(const std::string& text) {
    uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
    for (unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
    return hash;
}

Compiled compile_module(const std::string& source) {
    std::string folder = build_folder(), flags = compiler_flags();
    std::string name = format("modules/%016lx", hash_of(flags + source));
    Compiled compiled{folder + "/" + name + ".so", ""};
    if (!access(compiled.path.c_str(), R_OK)) return compiled;

    // Ranks that race take turns, and all but the first find the work done.
    int file = open((folder + "/" + name + ".cpp").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    if (file < 0) return {"", "cannot write to " + folder};
    flock(file, LOCK_EX);
    std::string command = "exec 2>&1; export PATH=\"$PATH:/usr/bin\"; cd " + shell_word(folder) + " && g++ " + flags +
                          " -I. " + name + ".cpp -o " + name + ".part -L. -lcuda-standin -lm -lc -lgcc && mv " +
                          name + ".part " + name + ".so";
    if (access(compiled.path.c_str(), R_OK) && !write_and_run(file, translate(source), command, compiled.log))
        compiled = {"", compiled.log + "g++ did not compile " + folder + "/" + name + ".cpp\n"};
    flock(file, LOCK_UN);
    close(file);
    return compiled;
}

}  // namespace standin

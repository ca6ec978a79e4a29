#include "core/traps.h"

#include <signal.h>

#include "core/fibers.h"
#include "core/memory.h"

namespace standin {
namespace {

struct sigaction earlier_actions[NSIG];

void on_signal(int number, siginfo_t* info, void* state) {
    if (in_kernel()) {
        if (number == SIGFPE) stop_kernel(IllegalInstruction, "an integer division by zero");
        if (number == SIGILL) stop_kernel(IllegalInstruction, "undefined behaviour");
        stop_kernel(IllegalAddress, "an access at " + describe_address(info->si_addr));
    }
    const struct sigaction& earlier = earlier_actions[number];
    if (earlier.sa_flags & SA_SIGINFO) return earlier.sa_sigaction(number, info, state);
    sigaction(number, &earlier, nullptr);
    raise(number);
}

}  // namespace

void install_traps() {
    static bool installed;
    if (installed) return;
    installed = true;
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    // The handler does not return from a kernel's fault, so it must not block the signal.
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigaction(number, &action, &earlier_actions[number]);
}

// Modules are compiled with -fsanitize=alignment,bounds-strict, and call these in place of libubsan.
struct SourceLocation {
    const char* file;
    unsigned line, column;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* location, void* address) {
    stop_kernel(MisalignedAddress, format("a misaligned access on line %u, at %s",
                                          static_cast<SourceLocation*>(location)->line, describe_address(address).c_str()));
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* location, void* index) {
    stop_kernel(IllegalAddress, format("index %ld is outside its array on line %u", long(index),
                                       static_cast<SourceLocation*>(location)->line));
}

}  // namespace standin

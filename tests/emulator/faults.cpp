// Turns what would be a fault on a GPU into a report of the kernel, thread and source line.

#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include <initializer_list>

#include "block.h"

namespace emulator {
namespace {

constexpr size_t SIGNAL_STACK_BYTES = 256 << 10;
struct sigaction earlier[NSIG];

void print_source_line(void* instruction) {
    Dl_info module;
    if (!dladdr(instruction, &module)) return;
    char command[4096];
    snprintf(command, sizeof command, "addr2line -Cfipe '%s' %#zx >&2", module.dli_fname,
             uintptr_t(instruction) - uintptr_t(module.dli_fbase));
    if (system(command)) fprintf(stderr, "%s\n", command);
}

void on_signal(int number, siginfo_t* info, void* context) {
    if (!running_kernel()) {
        // The instruction runs again, and the program's own handler gets its turn.
        sigaction(number, &earlier[number], nullptr);
        return;
    }
    print_source_line(
        reinterpret_cast<void*>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP]));
    if (number == SIGFPE) fault("integer division by zero");
    if (number == SIGILL) fault("trap");
    fault("illegal address %p", info->si_addr);
}

// The start of what the compiler passes to each of the sanitizer's handlers.
struct Location {
    const char* file;
    uint32_t line;
};

}  // namespace

void fault(const char* format, ...) {
    fprintf(stderr, "emulator: kernel %s, block (%u, %u, %u), thread (%u, %u, %u): ",
            running_kernel()->name, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y,
            threadIdx.z);
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    abort();
}

void catch_faults() {
    const stack_t stack = {map_guarded(SIGNAL_STACK_BYTES) - SIGNAL_STACK_BYTES, 0,
                           SIGNAL_STACK_BYTES};
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigset_t blocked;  // Every other signal is for the program's own threads.
    sigfillset(&blocked);
    for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
        sigaction(number, &action, &earlier[number]);
        sigdelset(&blocked, number);
    }
    pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
}

}  // namespace emulator

using emulator::fault;

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* where, void* address) {
    const auto* at = static_cast<const emulator::Location*>(where);
    fault("%s:%u: misaligned address %p", at->file, at->line, address);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* where, void* index) {
    const auto* at = static_cast<const emulator::Location*>(where);
    fault("%s:%u: index %d is outside its array", at->file, at->line, int(intptr_t(index)));
}

// A GPU shifts everything out where x86 would wrap the count.
extern "C" void __ubsan_handle_shift_out_of_bounds_abort(void* where, void*, void* count) {
    const auto* at = static_cast<const emulator::Location*>(where);
    fault("%s:%u: shift by %d bits", at->file, at->line, int(intptr_t(count)));
}

// The host side of the fake driver. One lock covers all of it, and nothing is ever freed, so that
// the use of a destroyed handle can be reported.
#pragma once

#include <functional>
#include <mutex>
#include <type_traits>

#include "../../vendor-headers/cuda.h"
#include "block.h"

struct CUctx_st {
    int references;
    size_t used_bytes;
};

namespace emulator {

// The real driver's codes, beyond those that Pulsar tells apart.
enum {
    INVALID_VALUE = 1,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ILLEGAL_STATE = 401,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
};

// Thrown to end a driver call. One with a reason is the caller's bug, and is printed.
struct Refusal {
    CUresult code;
    const char* reason;
};

inline void require(bool holds, CUresult code, const char* reason = nullptr) {
    if (!holds) throw Refusal{code, reason};
}

extern std::mutex& driver_lock;
CUresult call(const char* name, const std::function<void()>& body);

// Defines the entry point `name`. `parameters` and `arguments` are both in parentheses.
#define ENTRY(name, parameters, arguments)                                    \
    static void name##_body parameters;                                       \
    extern "C" CUresult name parameters {                                     \
        return call(#name, [&] { name##_body arguments; });                   \
    }                                                                         \
    static_assert(std::is_same_v<decltype(&name), decltype(CUdriver::name)>); \
    static void name##_body parameters

// The calling thread's context.
CUcontext context();

// Streams, events, modules and graphs belong to the context that made them.
struct Handle {
    CUcontext owner = context();
    bool destroyed = false;
};

template <class T>
T& live(T* handle) {
    require(handle && !handle->destroyed, INVALID_HANDLE, "the handle is null or destroyed");
    return *handle;
}

template <class T>
T& owned(T* handle) {
    require(live(handle).owner == context(), INVALID_HANDLE, "the handle is of another context");
    return *handle;
}

// Until the next call, touching another context's device memory faults: there is no peer access.
void reach_memory_of(CUcontext context);

using Work = std::function<void()>;

// Adds work to a stream, or to the graph that it is capturing.
void submit(CUstream stream, Work work);
void synchronize(CUstream stream);
void synchronize_context();

// Fails, and spoils the capture, if this thread is capturing a graph.
void forbid_during_capture();

}  // namespace emulator

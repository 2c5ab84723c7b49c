// CUDA's keywords, vector types and intrinsics, as far as one thread can compute them alone.
#pragma once

#include <math.h>
#include <stdint.h>

#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks take turns on one host thread. Being thread-local gathers a module's shared variables in
// a segment of their own, which the driver fills with garbage.
#define __shared__ static thread_local

#define VECTORS(name, T)                                              \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };          \
    static inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    static inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char)
VECTORS(uchar, unsigned char)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)
#undef VECTORS

template <class A, class B>
static inline auto min(A a, B b) {
    return decltype(a + b)(b < a ? b : a);
}
template <class A, class B>
static inline auto max(A a, B b) {
    return decltype(a + b)(b > a ? b : a);
}
static inline float min(float a, float b) { return fminf(a, b); }
static inline float max(float a, float b) { return fmaxf(a, b); }

static inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
static inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

// These saturate, and turn NaN into zero.
static inline int __float2int_rz(float x) {
    return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : int(x);
}
static inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
static inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }

static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static inline int __ffs(int x) { return __builtin_ffs(x); }
static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }

static inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
static inline float __fdividef(float a, float b) { return a / b; }
static inline float __frcp_rn(float x) { return 1.0f / x; }
static inline float rsqrtf(float x) { return 1.0 / sqrt(double(x)); }
#define __expf expf
#define __logf logf

static inline void sincospif(float x, float* sine, float* cosine) {
    const double angle = remainder(double(x), 2.0) * M_PI;
    *sine = sin(angle);
    *cosine = cos(angle);
}

template <class T>
static inline T __ldg(const T* address) {
    return *address;
}
template <class T>
static inline T __ldcg(const T* address) {
    return *address;
}
template <class T>
static inline T __ldcs(const T* address) {
    return *address;
}

static inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
static inline void __threadfence() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
static inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
[[noreturn]] static inline void __trap() { __builtin_trap(); }

// Threads change only at barriers, so a plain update is atomic among them.
#define ATOMIC(name, updated)                   \
    template <class T, class U>                 \
    static inline T name(T* address, U given) { \
        const T old = *address, value = given;  \
        *address = updated;                     \
        return old;                             \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicAnd, old& value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
ATOMIC(atomicExch, value)
#undef ATOMIC

template <class T, class U>
static inline T atomicCAS(T* address, U expected, U value) {
    const T old = *address;
    if (old == T(expected)) *address = value;
    return old;
}

// Device and pinned memory, and copies between them. A device address is a host address.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <map>
#include <vector>

#include "driver.h"

namespace emulator {
namespace {

constexpr size_t PAGE_BYTES = 4096;
constexpr size_t GUARD_BYTES = 1 << 20;
constexpr size_t ALIGNMENT_BYTES = 256;
constexpr uint8_t GARBAGE = 0xff, GARBAGE_HIGH = 0x7f;

enum class Kind { DEVICE, PINNED, REGISTERED };

struct Region {
    size_t bytes;
    Kind kind;
    CUcontext owner;
    bool closed = false;
};

auto& regions = *new std::map<uintptr_t, Region>;
size_t pinned_bytes;

uint8_t garbage_at(const uint8_t* address) {
    return uintptr_t(address) % 2 ? GARBAGE_HIGH : GARBAGE;
}
uint8_t* pointer(uintptr_t address) { return reinterpret_cast<uint8_t*>(address); }
size_t gib_setting(const char* name, double otherwise) {
    return setting(name, otherwise) * (1 << 30);
}
size_t vram_bytes() { return gib_setting("VRAM_GB", 4); }

// The region that overlaps a range, if any.
const std::pair<const uintptr_t, Region>* overlapping(uintptr_t start, size_t bytes) {
    auto found = regions.lower_bound(start + (bytes ? bytes : 1));
    if (found == regions.begin()) return nullptr;
    found--;
    return found->first + found->second.bytes > start ? &*found : nullptr;
}

// Whether the driver knows a range. It must then lie within one region.
bool is_known(uintptr_t start, size_t bytes, bool as_device_address) {
    const auto* found = overlapping(start, bytes);
    if (!found) return false;
    const auto& [first, region] = *found;
    require(start >= first && start + bytes <= first + region.bytes, INVALID_VALUE,
            "the range crosses the edge of an allocation");
    require(as_device_address || region.kind != Kind::DEVICE, INVALID_VALUE,
            "a host pointer is device memory");
    return true;
}

bool is_pinned(const void* host, size_t bytes) { return is_known(uintptr_t(host), bytes, false); }

uint8_t* device_range(CUdeviceptr start, size_t bytes) {
    require(is_known(start, bytes, true), INVALID_VALUE, "the device address is in no allocation");
    return pointer(start);
}

void protect(uintptr_t start, size_t bytes, bool open) {
    const uintptr_t first_page = start / PAGE_BYTES * PAGE_BYTES;
    mprotect(pointer(first_page), start + bytes - first_page, open ? PROT_READ | PROT_WRITE : 0);
}

void pin(size_t bytes) {
    require(pinned_bytes + bytes <= gib_setting("PINNED_GB", 1 << 20), CUDA_ERROR_OUT_OF_MEMORY);
    pinned_bytes += bytes;
}

void check_allocation(size_t bytes) {
    context();
    forbid_during_capture();
    require(bytes > 0, INVALID_VALUE, "the size is zero");
}

uint8_t* allocate(size_t bytes, Kind kind) {
    const size_t padded_bytes =
        round_up(bytes, kind == Kind::DEVICE ? ALIGNMENT_BYTES : PAGE_BYTES);
    uint8_t* start = map_guarded(padded_bytes) - padded_bytes;
    fill_garbage(start, padded_bytes);
    regions[uintptr_t(start)] = {bytes, kind, context()};
    return start;
}

// Waits for the device, as the real driver does. The addresses are never used again.
void release(uintptr_t start, Kind kind) {
    synchronize_context();
    const auto found = regions.find(start);
    require(found != regions.end() && found->second.kind == kind,
            kind == Kind::REGISTERED ? NOT_REGISTERED : INVALID_VALUE,
            "no such allocation starts there");
    const Region region = found->second;
    if (kind == Kind::DEVICE) protect(start, region.bytes, true);
    regions.erase(found);
    (kind == Kind::DEVICE ? region.owner->used_bytes : pinned_bytes) -= region.bytes;
    if (kind == Kind::REGISTERED) return;
    const uintptr_t end = start + region.bytes, first_page = start / PAGE_BYTES * PAGE_BYTES;
    if (!is_garbage(pointer(end), round_up(end, PAGE_BYTES) - end)) {
        fprintf(stderr, "emulator: something wrote past the end of an allocation of %zu bytes\n",
                region.bytes);
        abort();
    }
    mmap(pointer(first_page), end - first_page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
         -1, 0);
}

}  // namespace

void reach_memory_of(CUcontext context) {
    for (auto& [start, region] : regions) {
        const bool closed = region.kind == Kind::DEVICE && region.owner != context;
        if (closed != region.closed) protect(start, region.bytes, !closed);
        region.closed = closed;
    }
}

uint8_t* map_guarded(size_t bytes) {
    bytes = round_up(bytes, PAGE_BYTES);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    auto* mapped =
        static_cast<uint8_t*>(mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE, flags, -1, 0));
    require(mapped != MAP_FAILED && !mprotect(mapped + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE),
            CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory");
    return mapped + GUARD_BYTES + bytes;
}

void fill_garbage(void* memory, size_t bytes) {
    auto* start = static_cast<uint8_t*>(memory);
    uint8_t pattern[16];
    for (size_t i = 0; i < sizeof pattern; i++) pattern[i] = garbage_at(start + i);
    for (; bytes >= sizeof pattern; start += sizeof pattern, bytes -= sizeof pattern)
        memcpy(start, pattern, sizeof pattern);
    if (bytes) memcpy(start, pattern, bytes);
}

bool is_garbage(const void* memory, size_t bytes) {
    const auto* start = static_cast<const uint8_t*>(memory);
    for (size_t i = 0; i < bytes && i < 2; i++)
        if (start[i] != garbage_at(start + i)) return false;
    return bytes <= 2 || !memcmp(start, start + 2, bytes - 2);
}

ENTRY(cuMemGetInfo_v2, (CUsize * free, CUsize* total), (free, total)) {
    *total = vram_bytes();
    *free = *total - context()->used_bytes;
}

ENTRY(cuMemAlloc_v2, (CUdeviceptr * address, CUsize bytes), (address, bytes)) {
    check_allocation(bytes);
    const size_t left_bytes = vram_bytes() - context()->used_bytes;
    require(bytes <= left_bytes && gib_setting("STOLEN_GB", 0) <= left_bytes - bytes,
            CUDA_ERROR_OUT_OF_MEMORY);
    *address = uintptr_t(allocate(bytes, Kind::DEVICE));
    context()->used_bytes += bytes;
}

ENTRY(cuMemFree_v2, (CUdeviceptr address), (address)) { release(address, Kind::DEVICE); }

ENTRY(cuMemHostAlloc, (void** host, CUsize bytes, unsigned), (host, bytes, 0)) {
    check_allocation(bytes);
    pin(bytes);
    *host = allocate(bytes, Kind::PINNED);
}

ENTRY(cuMemFreeHost, (void* host), (host)) { release(uintptr_t(host), Kind::PINNED); }

ENTRY(cuMemHostRegister_v2, (void* host, CUsize bytes, unsigned), (host, bytes, 0)) {
    check_allocation(bytes);
    require(!overlapping(uintptr_t(host), bytes), ALREADY_REGISTERED,
            "part of the range is already pinned");
    pin(bytes);
    regions[uintptr_t(host)] = {bytes, Kind::REGISTERED, context()};
}

ENTRY(cuMemHostUnregister, (void* host), (host)) { release(uintptr_t(host), Kind::REGISTERED); }

ENTRY(cuMemHostGetDevicePointer_v2, (CUdeviceptr * address, void* host, unsigned flags),
      (address, host, flags)) {
    context();
    require(flags == 0 && is_pinned(host, 1), INVALID_VALUE,
            "the memory is not pinned, or flags are not 0");
    *address = uintptr_t(host);
}

// Pinned memory is read when the copy runs, and pageable memory at once.
ENTRY(cuMemcpyHtoDAsync_v2, (CUdeviceptr to, const void* from, CUsize bytes, CUstream stream),
      (to, from, bytes, stream)) {
    if (bytes == 0) return;
    uint8_t* device = device_range(to, bytes);
    if (is_pinned(from, bytes)) return submit(stream, [=] { memcpy(device, from, bytes); });
    forbid_during_capture();
    const auto* first = static_cast<const uint8_t*>(from);
    submit(stream, [=, staged = std::vector(first, first + bytes)] {
        memcpy(device, staged.data(), bytes);
    });
}

ENTRY(cuMemcpyDtoHAsync_v2, (void* to, CUdeviceptr from, CUsize bytes, CUstream stream),
      (to, from, bytes, stream)) {
    if (bytes == 0) return;
    const uint8_t* device = device_range(from, bytes);
    const bool pinned = is_pinned(to, bytes);
    submit(stream, [=] { memcpy(to, device, bytes); });
    if (!pinned) synchronize(stream);
}

ENTRY(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, CUsize bytes, CUstream stream),
      (to, value, bytes, stream)) {
    if (bytes == 0) return;
    submit(stream, [=, device = device_range(to, bytes)] { memset(device, value, bytes); });
}

}  // namespace emulator

// Kernels by name, and their launches. A module's image is ignored: the kernels' sources are
// compiled for the host when one of them is first asked for.

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include <map>
#include <string>
#include <vector>

#include "driver.h"

namespace {
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;
constexpr size_t MAX_ARGS_BYTES = 4096;
}  // namespace

struct CUfunc_st {
    CUmodule module;
    const emulator::Kernel* kernel;
    int max_shared_bytes = DEFAULT_SHARED_BYTES;
};

struct CUmod_st : emulator::Handle {
    std::map<std::string, CUfunc_st> functions;
};

namespace emulator {
namespace {

auto& kernels = *new std::map<std::string, const Kernel*>;

// Has the Makefile build `goal`, and loads the modules that it prints.
void load_modules(const std::string& goal) {
    Dl_info driver;
    dladdr(reinterpret_cast<void*>(load_modules), &driver);
    std::string folder = driver.dli_fname;
    folder.erase(folder.rfind('/') + 1);
    const std::string command = "cd '" + folder + "' && MAKEFLAGS= flock modules.lock " +
                                "make -s -j$(nproc) -C ../../tests/emulator " + goal;
    FILE* output = popen(command.c_str(), "r");
    require(output, NOT_FOUND, "cannot run make");
    std::vector<std::string> names;
    for (char name[256]; fscanf(output, "%255s", name) == 1;) names.push_back(name);
    require(pclose(output) == 0, NOT_FOUND, "the kernels do not compile");
    for (const std::string& name : names)
        if (!dlopen((folder + name).c_str(), RTLD_NOW)) throw Refusal{NOT_FOUND, dlerror()};
}

const Kernel* find_kernel(const std::string& name) {
    static bool has_plain;
    if (!kernels.count(name) && !has_plain) {
        load_modules("plain");
        has_plain = true;
    }
    if (!kernels.count(name)) load_modules("format KERNEL='" + name + "'");
    require(kernels.count(name), NOT_FOUND);
    return kernels[name];
}

CUfunc_st& usable(CUfunction function) {
    require(function, INVALID_HANDLE, "the function is null");
    owned(function->module);
    return *function;
}

const char* flaw_of(const Launch& launch, const CUfunc_st& function) {
    const auto [grid, block] = std::pair(launch.grid, launch.block);
    const uint64_t threads = uint64_t(block.x) * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || !threads) return "the grid or block is empty";
    if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "the grid is too large";
    if (threads > launch.kernel->max_threads || threads > 1024 || block.z > 64)
        return "the block has too many threads";
    if (launch.shared_bytes > size_t(function.max_shared_bytes))
        return "too much shared memory for its attribute";
    if (launch.kernel->args_bytes > MAX_ARGS_BYTES) return "the arguments are over 4 KB";
    return nullptr;
}

void describe(const Launch& launch, const char* remark) {
    const auto [grid, block] = std::pair(launch.grid, launch.block);
    fprintf(stderr, "emulator: %s<<<(%u, %u, %u), (%u, %u, %u), %zu>>>: %s\n", launch.kernel->name,
            grid.x, grid.y, grid.z, block.x, block.y, block.z, launch.shared_bytes, remark);
}

void run_traced(const Launch& launch, const void* args) {
    static const bool traced = setting("TRACE", 0);
    const uint64_t started = nanoseconds();
    run_grid(launch, args);
    if (traced)
        describe(launch, (std::to_string((nanoseconds() - started) / 1000) + " us").c_str());
}

}  // namespace

Kernel::Kernel(const char* name, size_t args_bytes, unsigned max_threads, void (*run)(const void*))
    : name(name), args_bytes(args_bytes), max_threads(max_threads), run(run) {
    kernels[name] = this;
}

ENTRY(cuModuleLoadData, (CUmodule * module, const void*), (module, nullptr)) {
    forbid_during_capture();  // As drivers before 12.3 do.
    const CUresult error = setting("MODULE_ERROR", CUDA_SUCCESS);
    require(error == CUDA_SUCCESS, error);
    *module = new CUmod_st;
}

ENTRY(cuModuleUnload, (CUmodule module), (module)) { owned(module).destroyed = true; }

ENTRY(cuModuleGetFunction, (CUfunction * function, CUmodule module, const char* name),
      (function, module, name)) {
    auto& functions = owned(module).functions;
    *function = &functions.try_emplace(name, CUfunc_st{module, find_kernel(name)}).first->second;
}

ENTRY(cuFuncGetAttribute, (int* value, int attribute, CUfunction function),
      (value, attribute, function)) {
    usable(function);
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
            *value = 0;
            break;  // Known only for whole modules.
        case CU_FUNC_ATTRIBUTE_PTX_VERSION:
            *value = ptx_version();
            break;
        case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            *value = function->max_shared_bytes;
            break;
        default:
            throw Refusal{INVALID_VALUE, "that attribute is not emulated"};
    }
}

ENTRY(cuFuncSetAttribute, (CUfunction function, int attribute, int value),
      (function, attribute, value)) {
    usable(function);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
        return require(value >= -1 && value <= 100, INVALID_VALUE, "a carve-out is a percentage");
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE,
            "that attribute cannot be set");
    const int limit = capability() >= 80 ? MAX_SHARED_BYTES : DEFAULT_SHARED_BYTES;
    require(value >= 0 && value <= limit, INVALID_VALUE, "consumer cards have less shared memory");
    function->max_shared_bytes = value;
}

ENTRY(cuLaunchKernelEx,
      (const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra),
      (config, function, arguments, extra)) {
    require(arguments && !extra, INVALID_VALUE, "a kernel takes one struct, through `arguments`");
    const Launch launch = {usable(function).kernel,
                           {config->gridDimX, config->gridDimY, config->gridDimZ},
                           {config->blockDimX, config->blockDimY, config->blockDimZ},
                           config->sharedMemBytes};
    const char* flaw = flaw_of(launch, *function);
    if (flaw) describe(launch, flaw);
    require(!flaw, INVALID_VALUE);
    const auto* first = static_cast<const uint8_t*>(arguments[0]);
    submit(config->hStream, [=, args = std::vector(first, first + launch.kernel->args_bytes)] {
        run_traced(launch, args.data());
    });
}

}  // namespace emulator

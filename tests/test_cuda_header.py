"""`vendor-headers/cuda.h` agrees with the toolkit's own header."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import harness

OURS = harness.ROOT / "vendor-headers/cuda.h"

# With this macro NVIDIA's header declares each exported symbol under its own name, old versions too.
THEIRS = """
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <stddef.h>
#include <type_traits>

template <class T> constexpr size_t size_of = sizeof(T);
template <> constexpr size_t size_of<void> = 0;
template <class A, class B> constexpr bool alike() {
    using To = std::remove_cv_t<std::remove_pointer_t<A>>;
    if constexpr (std::is_pointer_v<A> != std::is_pointer_v<B>) return false;
    else if constexpr (std::is_class_v<To>) return std::is_class_v<std::remove_pointer_t<B>>;
    else return size_of<To> == size_of<std::remove_cv_t<std::remove_pointer_t<B>>>;
}
template <class R, class... A, class S, class... B> constexpr bool same(R (*)(A...), S (*)(B...)) {
    if constexpr (sizeof...(A) != sizeof...(B)) return false;
    else return alike<R, S>() && (alike<A, B>() && ...);
}
"""


def toolkit_headers():
    fetched = harness.USER_CACHE / "toolchain/nvidia/cu13/bin/nvcc"
    for nvcc in filter(None, (os.environ.get("NVCC"), shutil.which("nvcc"), fetched)):
        toolkit = Path(shutil.which(nvcc) or nvcc).resolve().parent.parent
        for header in (*toolkit.glob("include/cuda.h"), *toolkit.glob("targets/*/include/cuda.h")):
            return header.parent
    return None


def comparison(header):
    """C++ that compiles only if every declaration in `header` matches NVIDIA's."""
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.S)
    constants = re.findall(r"(CU\w+) = (\w+)", header)
    claims = [f"{name} == {value}" for name, value in constants]
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, re.S):
        if name == "CUdriver":
            symbols = re.findall(r"\(\*(\w+)\)", body)
            claims += [f"same(ours::CUdriver().{symbol}, &{symbol})" for symbol in symbols]
            continue
        claims += [f"{of}(ours::{name}) == {of}({name})" for of in ("sizeof", "alignof")]
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            claims.append(f"offsetof(ours::{name}, {field}) == offsetof({name}, {field})")
            claims.append(f"sizeof(ours::{name}::{field}) == sizeof({name}::{field})")
    asserts = "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    return f"namespace ours {{\n{header}\n}}\n{THEIRS}\n{asserts}"


class CudaHeader(harness.TestCase):
    def complaints(self, header):
        headers, compiler = toolkit_headers(), shutil.which(os.environ.get("CXX", "c++"))
        if not headers or not compiler:
            self.skipTest("no CUDA toolkit")
        command = [compiler, "-std=c++17", "-fsyntax-only", "-w", f"-I{headers}", "-xc++", "-"]
        done = subprocess.run(command, input=comparison(header), capture_output=True, text=True)
        return done.stderr if done.returncode else ""

    def test_constants_layouts_symbols_and_arguments_match(self):
        self.assertEqual(self.complaints(OURS.read_text()), "")

    def test_a_mistake_of_each_kind_would_be_noticed(self):
        mistakes = {
            "CUDA_ERROR_NOT_READY": ("NOT_READY = 600", "NOT_READY = 601"),
            "CUlaunchAttribute": ("value[8]", "value[7]"),
            "&cuMemAlloc)": ("cuMemAlloc_v2", "cuMemAlloc"),
            "&cuInit)": ("cuInit)(unsigned flags", "cuInit)(unsigned flags, int more"),
        }
        header = OURS.read_text()
        for right, wrong in mistakes.values():
            header = header.replace(right, wrong)
        complaints = self.complaints(header)
        for named in mistakes:
            self.assertIn(named, complaints)

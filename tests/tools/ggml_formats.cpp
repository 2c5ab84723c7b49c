// llama.cpp's side of `pulsar bench --formats`: GB/s of weights from memory, times one row, on one
// thread. Each format gets the better of its plain and its repacked kernel.
//
//   c++ -O2 ggml_formats.cpp -I LLAMA/ggml/include -L LLAMA/build/bin -lggml-cpu -lggml-base

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr int WIDTH = 4096;
// Enough that starting a graph costs under 1% of a run.
constexpr int RUN_ROWS = 1024;
constexpr size_t MATRIX_BYTES = 256 << 20;
constexpr int TYPE_IDS[] = {0,  1,  30, 2,  3,  6,  7,  8,  10, 11, 12, 13,
                            14, 19, 29, 16, 17, 22, 18, 21, 20, 23, 39, 40};

// Sixteen rows of random blocks with ordinary values, repeated.
std::vector<uint8_t> random_run(ggml_type type) {
    const size_t block = ggml_type_size(type), fresh = 16 * ggml_row_size(type, WIDTH);
    std::vector<uint8_t> bytes(RUN_ROWS * ggml_row_size(type, WIDTH), 0x31);
    std::vector<float> values(ggml_blck_size(type));
    std::minstd_rand rng;
    for (size_t at = 0; at < fresh && ggml_is_quantized(type);) {
        std::generate_n(&bytes[at], block, [&] { return rng() >> 8; });
        ggml_get_type_traits(type)->to_float(&bytes[at], values.data(), values.size());
        if (std::all_of(values.begin(), values.end(), [](float w) { return std::abs(w) < 8; }) &&
            std::any_of(values.begin(), values.end(), [](float w) { return std::abs(w) > 1e-3; }))
            at += block;
    }
    for (size_t at = fresh; at < bytes.size(); at++) bytes[at] = bytes[at - fresh];
    return bytes;
}

double median_seconds(ggml_backend_t cpu, const std::vector<ggml_cgraph*>& graphs) {
    std::vector<double> seconds;
    for (ggml_cgraph* graph : graphs) {
        const auto start = std::chrono::steady_clock::now();
        ggml_backend_graph_compute(cpu, graph);
        const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
        seconds.push_back(time.count());
    }
    std::sort(seconds.begin(), seconds.end());
    return seconds[seconds.size() / 2];
}

// 0 if weights of this type cannot live in that kind of buffer.
double gb_per_second(ggml_backend_t cpu, ggml_backend_buffer_type_t kind, ggml_type type) {
    const std::vector<uint8_t> run = random_run(type);
    ggml_context* weights = ggml_init({1 << 20, nullptr, true});
    ggml_context* rest = ggml_init({16 << 20, nullptr, true});
    ggml_tensor* x = ggml_new_tensor_1d(rest, GGML_TYPE_F32, WIDTH);
    std::vector<ggml_cgraph*> graphs(MATRIX_BYTES / run.size());
    for (ggml_cgraph*& graph : graphs) {
        ggml_tensor* matrix = ggml_new_tensor_2d(weights, type, WIDTH, RUN_ROWS);
        graph = ggml_new_graph_custom(rest, 8, false);
        ggml_build_forward_expand(graph, ggml_mul_mat(rest, matrix, x));
    }
    ggml_backend_buffer_t buffers[] = {ggml_backend_alloc_ctx_tensors_from_buft(weights, kind),
                                       ggml_backend_alloc_ctx_tensors(rest, cpu)};
    double rate = 0;
    if (ggml_backend_supports_op(cpu, ggml_graph_node(graphs[0], 0))) {
        for (ggml_cgraph* graph : graphs)
            ggml_backend_tensor_set(ggml_graph_node(graph, 0)->src[0], run.data(), 0, run.size());
        std::fill_n(static_cast<float*>(x->data), WIDTH, 0.5f);
        rate = run.size() / median_seconds(cpu, graphs) / 1e9;
    }
    for (ggml_backend_buffer_t buffer : buffers) ggml_backend_buffer_free(buffer);
    ggml_free(weights);
    ggml_free(rest);
    return rate;
}

}  // namespace

int main() {
    ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    ggml_backend_t cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    const auto extra_kinds = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
    for (int id : TYPE_IDS) {
        const auto type = static_cast<ggml_type>(id);
        double rate = gb_per_second(cpu, ggml_backend_cpu_buffer_type(), type);
        for (auto* kind = extra_kinds(ggml_backend_get_device(cpu)); *kind; kind++)
            rate = std::max(rate, gb_per_second(cpu, *kind, type));
        std::printf("%-8s%9.2f\n", ggml_type_name(type), rate);
    }
}

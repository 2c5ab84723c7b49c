// Runs a struct of `cu/formats/` on the host, for the test in `src/formats/tests.rs`.
//
// Arguments: a format and a number of groups. Stdin: a row of weights, then for each group 32
// activation codes and their f32 scale. Stdout: the row as f32, then its product.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "../../cu/formats/formats.cuh"

template <class F> int run(int groups) {
    const size_t row_bytes = groups * 32 / F::BLOCK_WEIGHTS * F::BLOCK_BYTES;
    std::vector<uint4> staged(row_bytes / 16 + 4);
    uint8_t* row = reinterpret_cast<uint8_t*>(staged.data() + 1) + F::ALIGN;
    if (fread(row, row_bytes, 1, stdin) != 1) return 1;

    float sums[8] = {};
    for (int g = 0; g < groups; g++) {
        struct {
            int codes[8];
            float scale;
        } x;
        if (fread(&x, sizeof x, 1, stdin) != 1) return 1;
        const Group w = F::unpack(row, g, F::table());
        int half_sums[2] = {};
        for (int i = 0; i < 32; i++) {
            const int half = F::SPLIT ? i / 16 : 0;
            const int8_t code = w.codes[i / 4] >> 8 * (i % 4);
            const float weight = w.scale[half] * code - (F::MINS ? w.min[half] : 0.0f);
            fwrite(&weight, sizeof weight, 1, stdout);
            half_sums[i / 16] += int8_t(x.codes[i / 4] >> 8 * (i % 4));
        }
        const float dot = group_dot<F>(w, x.codes, half_sums[0], half_sums[1]);
        sums[g % 8] = fmaf(dot, x.scale, sums[g % 8]);
    }
    for (int step = 4; step > 0; step /= 2)
        for (int i = 0; i < step; i++) sums[i] += sums[i + step];
    return fwrite(sums, sizeof(float), 1, stdout) != 1;
}

int main(int count, char** arguments) {
#define CASE(name) \
    if (count == 3 && arguments[1] == std::string(#name)) return run<format_##name>(atoi(arguments[2]));
    CASES  // The test defines this as a CASE for each format.
    return 2;
}

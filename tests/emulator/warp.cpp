// What the lanes of a warp compute together. Fragment layouts are those of the PTX manual: lane
// 4 * group + pair holds, of an 8 x 8 tile, columns 2 * pair and 2 * pair + 1 of row `group`.

#include <immintrin.h>
#include <string.h>

#include "block.h"

namespace emulator {
namespace {

using Operands = void* const[LANES];
using Floats8 = float __attribute__((vector_size(32)));

template <class T>
T& of_lane(Operands& operands, int lane) {
    return *static_cast<T*>(operands[lane]);
}

struct Shuffle {
    uint64_t value, result;
    int source;
};

void shuffle_all(Operands& operands) {
    for (int i = 0; i < LANES; i++) {
        Shuffle& own = of_lane<Shuffle>(operands, i);
        own.result = of_lane<Shuffle>(operands, own.source).value;
    }
}

void votes_all(Operands& operands) {
    uint32_t mask = 0;
    for (int i = 0; i < LANES; i++) mask |= of_lane<uint32_t>(operands, i) << i;
    for (int i = 0; i < LANES; i++) of_lane<uint32_t>(operands, i) = mask;
}

struct TileLoad {
    uint32_t* tiles;
    const void* row;
};

template <bool TRANSPOSED>
void load_all(Operands& operands) {
    uint16_t halves[4][8][8];
    for (int i = 0; i < LANES; i++)
        memcpy(halves[i / 8][i % 8], of_lane<TileLoad>(operands, i).row, 16);
    for (int i = 0; i < LANES; i++)
        for (int tile = 0; tile < 4; tile++) {
            const auto at = [&](int row, int column) -> uint32_t {
                return TRANSPOSED ? halves[tile][column][row] : halves[tile][row][column];
            };
            of_lane<TileLoad>(operands, i).tiles[tile] =
                at(i / 4, i % 4 * 2) | at(i / 4, i % 4 * 2 + 1) << 16;
        }
}

void require_tensor_cores(Site site) {
    static const bool present = ptx_version() >= 80;
    if (!present)
        fault("%s:%d: code for this card has no tensor core instructions", site.file, site.line);
}

void load(WarpOp op, TileLoad operand, Site site) {
    require_tensor_cores(site);
    if (uintptr_t(operand.row) % 16 || !is_shared(operand.row, 16))
        fault("%s:%d: a tile's row, %p, is not 16 aligned bytes of shared memory", site.file,
              site.line, operand.row);
    meet_warp(op, &operand, site);
}

struct Mma {
    float* sums;
    uint32_t a[4], b[2];
};

void widen(const uint16_t (&halves)[8], Floats8& floats) {
#ifdef __F16C__
    floats = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
#else
    for (int i = 0; i < 8; i++) floats[i] = __builtin_bit_cast(_Float16, halves[i]);
#endif
}

// A is tiles (top left, bottom left, top right, bottom right); B is two tiles, stored transposed.
void mma_all(Operands& operands) {
    uint16_t a_halves[4][8][8], b_halves[16][8];
    for (int i = 0; i < LANES; i++) {
        const Mma& own = of_lane<Mma>(operands, i);
        const int group = i / 4, column = i % 4 * 2;
        for (int tile = 0; tile < 4; tile++)
            memcpy(&a_halves[tile][group][column], &own.a[tile], 4);
        for (int tile = 0; tile < 2; tile++) {
            b_halves[8 * tile + column][group] = own.b[tile];
            b_halves[8 * tile + column + 1][group] = own.b[tile] >> 16;
        }
    }
    Floats8 a[4][8], b[16];
    for (int i = 0; i < 32; i++) widen(a_halves[i / 8][i % 8], a[i / 8][i % 8]);
    for (int k = 0; k < 16; k++) widen(b_halves[k], b[k]);
    for (int row = 0; row < 16; row++) {
        Floats8 sums = {};
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) sums += a[k / 8 * 2 + row / 8][row % 8][k % 8] * b[k];
#pragma GCC unroll 8
        for (int column = 0; column < 8; column++)
            of_lane<Mma>(operands, row % 8 * 4 + column / 2).sums[row / 8 * 2 + column % 2] +=
                sums[column];
    }
}

struct IntegerMma {
    int* sums;
    int8_t a[4][4], b[2][4];
};

// The same layout, with four bytes in the place of two halves.
void integer_mma_all(Operands& operands) {
    int8_t a[16][32], b[8][32];
    for (int i = 0; i < LANES; i++) {
        const IntegerMma& own = of_lane<IntegerMma>(operands, i);
        for (int tile = 0; tile < 4; tile++)
            memcpy(&a[i / 4 + tile % 2 * 8][i % 4 * 4 + tile / 2 * 16], own.a[tile], 4);
        for (int tile = 0; tile < 2; tile++) memcpy(&b[i / 4][i % 4 * 4 + tile * 16], own.b[tile], 4);
    }
    for (int row = 0; row < 16; row++) {
        for (int column = 0; column < 8; column++) {
            int sum = 0;
            for (int k = 0; k < 32; k++) sum += a[row][k] * b[column][k];
            of_lane<IntegerMma>(operands, row % 8 * 4 + column / 2).sums[row / 8 * 2 + column % 2] += sum;
        }
    }
}

}  // namespace

uint64_t shuffle(uint64_t value, int source_lane, Site site) {
    Shuffle operand = {value, 0, source_lane};
    meet_warp(shuffle_all, &operand, site);
    return operand.result;
}

uint32_t votes(bool vote, Site site) {
    uint32_t operand = vote;
    meet_warp(votes_all, &operand, site);
    return operand;
}

void load_tiles(uint32_t (&tiles)[4], const void* shared, Site site) {
    load(load_all<false>, {tiles, shared}, site);
}

void load_tiles_transposed(uint32_t (&tiles)[4], const void* shared, Site site) {
    load(load_all<true>, {tiles, shared}, site);
}

void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site) {
    require_tensor_cores(site);
    Mma operand = {sums, {a[0], a[1], a[2], a[3]}, {b0, b1}};
    meet_warp(mma_all, &operand, site);
}

void mma(int (&sums)[4], const int (&a)[4], int b0, int b1, Site site) {
    require_tensor_cores(site);
    IntegerMma operand = {sums, {}, {}};
    memcpy(operand.a, a, sizeof a);
    memcpy(operand.b[0], &b0, sizeof b0);
    memcpy(operand.b[1], &b1, sizeof b1);
    meet_warp(integer_mma_all, &operand, site);
}

}  // namespace emulator

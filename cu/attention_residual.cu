// Mixes a token's earlier residuals by a softmax over their scores.

#include "activation.cuh"
#include "rows.cuh"

#include "args/attention_residual.h"

// A block for each row.
KERNEL(attention_residual, AttentionResidualArgs, 1024, 1) {
    __shared__ float products[MAX_RESIDUALS][WARP], squares[MAX_RESIDUALS][WARP], scores[MAX_RESIDUALS];
    const int width = a.out.width, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const size_t row = blockIdx.x;
    for (int c = 32 * threadIdx.x; c < width; c += 32 * blockDim.x) prefetch(a.query + c);
    if (!begin(a.control)) return;

    for (int i = 0; i < a.count; i++) {
        float4 product = splat(0.0f), square = splat(0.0f);
#pragma unroll 2
        for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
            const float4 x = load4(a.inputs[i] + row * width + c);
            product = fma4(x, load4(a.query + c), product);
            square = fma4(x, x, square);
        }
        const float2 sums = make_float2(lanes_sum((product.x + product.y) + (product.z + product.w)), lanes_sum((square.x + square.y) + (square.z + square.w)));
        if (lane == 0) products[i][warp] = sums.x, squares[i][warp] = sums.y;
    }
    __syncthreads();
    for (int i = warp; i < a.count; i += warps) {
        const float product = lanes_sum(lane < warps ? products[i][lane] : 0.0f);
        const float square = lanes_sum(lane < warps ? squares[i][lane] : 0.0f);
        if (lane == 0) scores[i] = product * rsqrtf(square / width + a.eps);
    }
    __syncthreads();

    // In every warp, lane i holds the weight of input i.
    const float score = lane < a.count ? scores[lane] : NO_SCORE;
    const float share = portable_exp(score - lanes_max(score)), weight = share / lanes_sum(share);
    for (int c = 4 * threadIdx.x; c - 4 * lane < width; c += 4 * blockDim.x) {
        float4 sum = splat(0.0f);
#pragma unroll 4
        for (int i = 0; i < a.count; i++) {
            const float4 x = c < width ? load4(a.inputs[i] + row * width + c) : splat(0.0f);
            sum = fma4(x, splat(shuffle(weight, i)), sum);
        }
        store_channels(a.out, row, c, sum);
    }
}

// The steps of the forward pass on one thread's values, however they were loaded.
#pragma once

#include "device/columns.cuh"
#include "ops/norm/activation.cuh"
#include "ops/norm/moments.cuh"
#include "ops/row_norm/problem.h"

namespace jax_norms {

// Turns `x` into the rounded total, which is all that the backward pass will have.
template <typename F, int kChunks>
__device__ __forceinline__ void add_residual(
    const RowNormForward& norm, const ChunkRun<F, kChunks>& run, bool store,
    typename ChunkRun<F, kChunks>::Values& x,
    const typename ChunkRun<F, kChunks>::Values& residual) {
#pragma unroll
  for (int i = 0; i < run.kCount; ++i) x[i] += residual[i];
  Bits total[kChunks];
  pack<F>(norm.total, x, total);
  if (store && norm.total) run.store_bits(norm.total, total);
  unpack<F>(norm.total, total, x);
}

}  // namespace jax_norms

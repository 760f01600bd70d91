// The steps of the forward pass on one thread's values, however they were loaded.
#pragma once

#include "common/columns.cuh"
#include "norms/activation.cuh"
#include "norms/moments.cuh"
#include "norms/row_norm.h"

namespace jax_norms {

// Calls `function` with the Format of the norm's arrays. The total needs no say: it has the dtype
// of x and the residual, or float32 if they differ.
template <typename Function>
void with_format(const RowNormForward& norm, Function function) {
  with_format({norm.x, norm.residual, norm.y}, function);
}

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

// The moments of the team's `count` values. Subtracts the pivot from `x`.
template <typename Run, typename AnyTeam, typename Real = typename Run::Real>
__device__ __forceinline__ Moments<Real> measure(bool centered, const Run& run, AnyTeam& team,
                                                 Real count, typename Run::Values& x) {
  if (!centered) return {count, 0, 0, team.template reduce<Sum>(dot(x, x))};
  // Most rows have a mean near 0, and need one round. The rest take another, around that mean.
  Real pivot = 0;
#pragma unroll 1
  for (bool first = true;; first = false) {
    Real sums[] = {fold<Sum, Run::kCount>([&](int i) { return x[i]; }), dot(x, x)};
    team.template reduce<Sum>(sums);
    const Moments<Real> moments = Moments<Real>::around(pivot, count, sums[0], sums[1]);
    const bool again = first && moments.cancelled();
    // Teams that share a warp repeat together, which leaves a settled one's result as it is.
    if (!__any_sync(~0u, again)) return moments;
    pivot = again ? moments.offset : 0;
    run.subtract_inside(x, pivot);
  }
}

}  // namespace jax_norms

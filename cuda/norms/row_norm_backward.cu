#include "common/column_sums.h"
#include "common/row_walk.cuh"
#include "norms/activation.cuh"
#include "norms/row_norm.h"

namespace jax_norms {
namespace {

template <int kElements>
constexpr int kMaxBlock = kElements <= 16 ? 512 : 384;

// With g = d_y * scale, d_x = rstd * (g - mean(g) - normalized * mean(g * normalized)). RMS norm
// lacks the middle term. Here `d_scale` and `d_bias` have a row for each squad.
template <typename F, int kElements, bool kSplit>
__global__ void __launch_bounds__(kMaxBlock<kElements>)
    row_norm_backward_kernel(const __grid_constant__ Walk walk,
                             const __grid_constant__ RowNormBackward norm, Pass split_pass,
                             Array parts) {
  const Pass pass = kSplit ? split_pass : Pass::kWhole;
  using Real = typename F::Real;
  using Walker = RowWalker<F, kElements>;
  const Walker walker(walk);
  const Statistics& saved = norm.statistics;
  const int lane = walker.scalar_lane();
  const Array statistic = lane == 0   ? saved.rstd
                          : lane == 1 ? saved.pivot
                          : lane == 2 ? saved.offset
                                      : Array();
  const auto fetch = [&](const typename Walker::Row& row) {
    walker.fetch(row, 0, norm.x);
    walker.fetch(row, 1, norm.d_y);
    if (norm.d_total) walker.fetch(row, 2, norm.d_total);
    walker.fetch_scalar(row, statistic.as<Real>());
  };
  walker.start(fetch);
  Team<Real> team(walk.team, walker.place.block);

  Real scale[kElements], d_scale[kElements] = {}, d_bias[kElements] = {};
  walker.columns().load(norm.affine.scale, 1, scale);
  const Real scale_offset = norm.affine.scale_offset;
#pragma unroll
  for (Real& value : scale) value += scale_offset;

  walker.for_each_row(fetch, [&](const typename Walker::Row& row) {
    Real normalized[kElements], g[kElements];
    walker.read(row, 0, norm.x, normalized);
    if (norm.centered) {
      const Real pivot = walker.read_scalar(row, 1), offset = walker.read_scalar(row, 2);
#pragma unroll
      for (Real& value : normalized) value = (value - pivot) - offset;
    }
    const Real rstd = walker.read_scalar(row, 0);
#pragma unroll
    for (Real& value : normalized) value *= rstd;

    if (norm.affine.activation == Activation::kNone) {
      walker.read(row, 1, norm.d_y, g);
    } else {
      // The bias is loaded again for each row: registers for it would slow every other case.
      Real input[kElements];
      walker.columns().load(norm.affine.bias, 0, input);
#pragma unroll
      for (int i = 0; i < kElements; ++i) input[i] = fma(normalized[i], scale[i], input[i]);
      walker.read(row, 1, norm.d_y, g);
      backpropagate(norm.affine.activation, g, [&](int i) { return input[i]; });
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      d_scale[i] = fma(g[i], normalized[i], d_scale[i]);
      d_bias[i] += g[i];
      g[i] *= scale[i];
    }
    if (!norm.d_x && !norm.d_residual) return;

    Real* row_parts = parts.as<Real>() + row.index * walk.team.blocks * 2;
    Real sums[2];
    if (pass == Pass::kApply) {
      sums[0] = row_parts[0];
      sums[1] = row_parts[1];
    } else {
      sums[0] = dot(g, normalized);
      if (norm.centered) {
        sums[1] = fold<Sum, kElements>([&](int i) { return g[i]; });
        team.template reduce<Sum>(sums);
      } else {
        sums[0] = team.template reduce<Sum>(sums[0]);
        sums[1] = 0;
      }
    }
    if (pass == Pass::kMeasure) {
      if (walker.place.member == 0) {
        row_parts[2 * walker.place.block] = sums[0];
        row_parts[2 * walker.place.block + 1] = sums[1];
      }
      return;
    }

    const Real inverse_width =
        fast_reciprocal(static_cast<Real>(static_cast<int>(norm.shape.width)));
    const Real slope = sums[0] * inverse_width, mean = sums[1] * inverse_width;
#pragma unroll
    for (int i = 0; i < kElements; ++i) g[i] = rstd * fma(-slope, normalized[i], g[i] - mean);
    if (norm.d_total) {
      Real d_total[kElements];
      walker.read(row, 2, norm.d_total, d_total);
#pragma unroll
      for (int i = 0; i < kElements; ++i) g[i] += d_total[i];
    }
    if (norm.d_x) row.run.store(norm.d_x, g);
    if (norm.d_residual) row.run.store(norm.d_residual, g);
  });

  if (pass == Pass::kMeasure) return;
  if (norm.d_scale) walker.store_column_sums(d_scale, norm.d_scale.as<Real>());
  if (norm.d_bias) walker.store_column_sums(d_bias, norm.d_bias.as<Real>());
}

// Replaces the first pair of sums in each row with those of the whole row.
template <typename Real>
__global__ void merge_row_sums_kernel(TeamShape shape, Array parts, int parts_per_row) {
  Real* row_parts = parts.as<Real>() + int64_t{blockIdx.x} * parts_per_row * 2;
  Real sums[2] = {};
  for (int i = threadIdx.x; i < parts_per_row; i += blockDim.x) {
    sums[0] += row_parts[2 * i];
    sums[1] += row_parts[2 * i + 1];
  }
  Team<Real>(shape, 0).template reduce<Sum>(sums);
  if (threadIdx.x == 0) {
    row_parts[0] = sums[0];
    row_parts[1] = sums[1];
  }
}

template <typename F, int kElements, bool kSplit = false>
WalkVariant variant() {
  return {reinterpret_cast<const void*>(row_norm_backward_kernel<F, kElements, kSplit>), kElements,
          kMaxBlock<kElements>};
}

template <typename F>
void run(const RowNormBackward& norm, const RowNormBackwardScratch& scratch, cudaStream_t stream) {
  WalkNeeds needs = {.name = "row_norm_backward",
                     .chunk = F::kChunk,
                     .arrays = norm.d_total ? 3 : 2,
                     .reduces_rows = norm.d_x || norm.d_residual,
                     .sums_columns = norm.d_scale || norm.d_bias};
  Walk walk;
  if constexpr (F::kChunk == 2) {
    walk = plan_walk(norm.shape, needs, {variant<F, 8>()});
  } else {
    walk = plan_walk(norm.shape, needs, {variant<F, 8>(), variant<F, 16>(), variant<F, 24>()});
  }
  const bool splits = needs.reduces_rows && walk.splits_rows();
  if (splits) {
    needs.name = "row_norm_split";
    needs.reduces_rows = false;
    walk = plan_walk(norm.shape, needs, {variant<F, 2 * F::kChunk, true>()});
  }

  RowNormBackward by_squad = norm;
  if (walk.squads > 1 && norm.d_scale) by_squad.d_scale = scratch.d_scale;
  if (walk.squads > 1 && norm.d_bias) by_squad.d_bias = scratch.d_bias;
  if (splits) {
    const TeamShape merger = plan_merge(walk);
    walk.launch(stream, by_squad, Pass::kMeasure, scratch.parts);
    launch(merge_row_sums_kernel<typename F::Real>, norm.shape.groups * norm.shape.rows,
           {merger.threads}, stream, merger, scratch.parts, walk.team.blocks);
  }
  walk.launch(stream, by_squad, splits ? Pass::kApply : Pass::kWhole, scratch.parts);
  if (walk.squads > 1) {
    sum_columns({norm.shape.groups, walk.squads, norm.shape.width},
                {by_squad.d_scale, norm.d_scale}, {by_squad.d_bias, norm.d_bias}, stream);
  }
}

}  // namespace

void row_norm_backward(const RowNormBackward& norm, Scratch scratch, cudaStream_t stream) {
  const RowNormBackwardScratch parts(scratch, norm.shape, compute_dtype(norm.x.dtype));
  if (row_norm_backward_small(norm, stream)) return;
  with_format({norm.x, norm.d_y, norm.d_total, norm.d_x, norm.d_residual},
              [&]<typename F>(F) { run<F>(norm, parts, stream); });
}

}  // namespace jax_norms

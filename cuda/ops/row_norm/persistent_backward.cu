// The backward pass on any rows. Threads are persistent, so they keep their columns' sums.
#include <array>

#include "layouts/persistent_rows.cuh"
#include "ops/norm/activation.cuh"
#include "ops/partials/partials.h"
#include "plan/tuning.h"

namespace jax_norms::row_norm {
namespace {

// The instances with the fewest columns, in one dtype, fit in 96 registers.
template <typename F, int kElements, bool kSplit>
constexpr int kBound =
    kElements > 16 ? 384
    : kElements == 8 && (kSplit ? std::is_same_v<F, Format<DType::kFloat32>> : F::kChunk == 8)
        ? 640
        : 512;

// With g = d_y * scale, d_x = rstd * (g - mean(g) - normalized * mean(g * normalized)). RMS norm
// lacks the middle term. Here `d_scale` and `d_bias` have a row for each worker.
template <typename F, int kElements, bool kSplit>
__global__ void __launch_bounds__(kBound<F, kElements, kSplit>)
    persistent_backward_kernel(const __grid_constant__ PersistentRows layout,
                               const __grid_constant__ RowNormBackward norm, Pass split_pass,
                               Array products_by_part, Array sums_by_part) {
  const Pass pass = kSplit ? split_pass : Pass::kWhole;
  using Real = typename F::Real;
  using Loop = PersistentLoop<F, kElements>;
  const Loop loop(layout);
  const Statistics& saved = norm.statistics;
  const int lane = loop.scalar_lane();
  const Array statistic = lane == 0   ? saved.rstd
                          : lane == 1 ? saved.pivot
                          : lane == 2 ? saved.offset
                                      : Array();
  const auto fetch = [&](const typename Loop::Row& row) {
    loop.fetch(row, 0, norm.x);
    loop.fetch(row, 1, norm.d_y);
    if (norm.d_total) loop.fetch(row, 2, norm.d_total);
    loop.fetch_scalar(row, statistic.as<Real>());
  };
  loop.start(fetch);
  Reducer<Real> reducer(layout.per_row, loop.place.block);

  Real scale[kElements], d_scale[kElements] = {}, d_bias[kElements] = {};
  loop.columns().load(norm.affine.scale, 1, scale);
  const Real scale_offset = norm.affine.scale_offset;
#pragma unroll
  for (Real& value : scale) value += scale_offset;

  loop.for_each_row(fetch, [&](const typename Loop::Row& row) {
    Real normalized[kElements], g[kElements];
    loop.read(row, 0, norm.x, normalized);
    if (norm.centered) {
      const Real pivot = loop.read_scalar(row, 1), offset = loop.read_scalar(row, 2);
#pragma unroll
      for (Real& value : normalized) value = (value - pivot) - offset;
    }
    const Real rstd = loop.read_scalar(row, 0);
#pragma unroll
    for (Real& value : normalized) value *= rstd;

    if (norm.affine.activation == Activation::kNone) {
      loop.read(row, 1, norm.d_y, g);
    } else {
      // The bias is loaded again for each row: registers for it would slow every other case.
      Real input[kElements];
      loop.columns().load(norm.affine.bias, 0, input);
#pragma unroll
      for (int i = 0; i < kElements; ++i) input[i] = fma(normalized[i], scale[i], input[i]);
      loop.read(row, 1, norm.d_y, g);
      backpropagate(norm.affine.activation, g, [&](int i) { return input[i]; });
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      d_scale[i] = fma(g[i], normalized[i], d_scale[i]);
      d_bias[i] += g[i];
      g[i] *= scale[i];
    }
    if (!norm.d_x && !norm.d_residual) return;

    const int64_t first_part = row.index * layout.per_row.blocks;
    Real sums[2];
    if (pass == Pass::kApply) {
      sums[0] = products_by_part.as<Real>()[first_part];
      sums[1] = sums_by_part.as<Real>()[first_part];
    } else {
      sums[0] = dot(g, normalized);
      if (norm.centered) {
        sums[1] = fold<Sum, kElements>([&](int i) { return g[i]; });
        reducer.template reduce<Sum>(sums);
      } else {
        sums[0] = reducer.template reduce<Sum>(sums[0]);
        sums[1] = 0;
      }
    }
    if (pass == Pass::kMeasure) {
      if (loop.place.rank == 0) {
        products_by_part.as<Real>()[first_part + loop.place.block] = sums[0];
        sums_by_part.as<Real>()[first_part + loop.place.block] = sums[1];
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
      loop.read(row, 2, norm.d_total, d_total);
#pragma unroll
      for (int i = 0; i < kElements; ++i) g[i] += d_total[i];
    }
    if (norm.d_x) row.run.store(norm.d_x, g);
    if (norm.d_residual) row.run.store(norm.d_residual, g);
  });

  if (pass == Pass::kMeasure) return;
  if (norm.d_scale) loop.store_column_sums(d_scale, norm.d_scale.as<Real>());
  if (norm.d_bias) loop.store_column_sums(d_bias, norm.d_bias.as<Real>());
}

template <typename F, bool kSplit, int... kElements>
Refusal plan_variants(const RowNormBackward& norm, Planner& planner) {
  const auto layout = tuning::persistent_rows(norm, {{kElements, kBound<F, kElements, kSplit>}...},
                                              kSplit, planner);
  if (kSplit && (!layout || layout->per_row.blocks > max_row_parts(norm.shape)))
    return "the parts would be too short";
  if (!layout || (!kSplit && layout->splits_rows() && norm.reduces_rows()))
    return "a row does not fit a cluster";

  const RowNormBackwardScratch scratch(planner.scratch, norm.shape, compute_dtype(norm.x.dtype));
  const auto [products, sums] = scratch.parts;
  RowNormBackward by_worker = norm;
  if (layout->workers > 1 && norm.d_scale) by_worker.d_scale = scratch.d_scale;
  if (layout->workers > 1 && norm.d_bias) by_worker.d_bias = scratch.d_bias;
  const auto launch =
      [&, kernel = std::array{
              persistent_backward_kernel<F, kElements, kSplit>...}[layout->variant]](Pass pass) {
        planner.launch(kernel, layout->launch_shape(), *layout, by_worker, pass, scratch.parts[0],
                       scratch.parts[1]);
      };
  if (kSplit) {
    launch(Pass::kMeasure);
    sum_groups({norm.shape.segments * norm.shape.rows, layout->per_row.blocks},
               {products, products}, {sums, sums}, planner);
  }
  launch(kSplit ? Pass::kApply : Pass::kWhole);
  if (layout->workers > 1) {
    sum_columns({norm.shape.segments, layout->workers, norm.shape.width},
                {by_worker.d_scale, norm.d_scale}, {by_worker.d_bias, norm.d_bias}, planner);
  }
  return kPlanned;
}

template <bool kSplit>
Refusal plan(const RowNormBackward& norm, Planner& planner) {
  return with_format(planner.dtypes, [&]<typename F>(F) {
    if constexpr (kSplit) {
      return plan_variants<F, true, 2 * F::kChunk>(norm, planner);
    } else if constexpr (F::kChunk == 2) {
      return plan_variants<F, false, 8>(norm, planner);
    } else {
      return plan_variants<F, false, 8, 16, 24>(norm, planner);
    }
  });
}

constexpr Features kTakes = "activation segments mixed_dtypes float64";

}  // namespace

const Family<RowNormBackward> kPersistentBackward = {"persistent_rows", {}, kTakes, plan<false>};
const Family<RowNormBackward> kSplitBackward = {"split_rows", {}, kTakes, plan<true>};

}  // namespace jax_norms::row_norm

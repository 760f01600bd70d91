#include "common/row_walk.cuh"
#include "norms/activation.cuh"
#include "norms/moments.cuh"
#include "norms/row_norm.h"

namespace jax_norms {
namespace {

template <int kElements>
constexpr int kMaxBlock = kElements <= 24 ? 512 : 256;

template <typename F, int kElements>
__global__ void __launch_bounds__(kMaxBlock<kElements>)
    row_norm_forward_kernel(const __grid_constant__ RowNormForward norm,
                            const __grid_constant__ Walk walk, Pass pass, Array parts) {
  using Real = typename F::Real;
  using Walker = RowWalker<F, kElements>;
  const Walker walker(walk);
  const auto fetch = [&](const typename Walker::Row& row) {
    walker.fetch(row, 0, norm.x);
    if (norm.residual) walker.fetch(row, 1, norm.residual);
  };
  walker.start(fetch);
  Team<Real> team(walk.team, walker.place.block);

  Real scale[kElements], bias[kElements];
  walker.load_columns(norm.affine.scale, 1, scale);
  walker.load_columns(norm.affine.bias, 0, bias);
  const Real scale_offset = norm.affine.scale_offset, epsilon = norm.epsilon;
#pragma unroll
  for (Real& value : scale) value += scale_offset;
  const Real count = pass == Pass::kWhole ? norm.shape.width : walker.block_columns();

  walker.for_each_row(fetch, [&](const typename Walker::Row& row) {
    Real x[kElements];
    walker.read(row, 0, norm.x, x);
    if (norm.residual) {
      Real residual[kElements];
      walker.read(row, 1, norm.residual, residual);
#pragma unroll
      for (int i = 0; i < kElements; ++i) x[i] += residual[i];
      // The norm is that of the rounded total, which is all that the backward pass will have.
      Bits total[Walker::kChunks];
      pack<F>(norm.total.dtype, x, total);
      if (norm.total && pass != Pass::kMeasure) row.run.store_bits(norm.total, total);
      unpack<F>(norm.total.dtype, total, x);
    }

    Moments<Real>* row_parts = parts.as<Moments<Real>>() + row.index * walk.team.blocks;
    const auto value = [&](int i) { return x[i]; };
    const auto square = [&](int i) { return x[i] * x[i]; };
    Moments<Real> moments = {count, 0, 0, 0};
    if (pass == Pass::kApply) moments = row_parts[0];
    if (norm.centered) {
      if (pass != Pass::kApply) {
        const Real sum = team.template reduce<Sum>(fold<Sum, kElements>(value));
        moments.pivot = sum * fast_reciprocal(fmax(count, Real{1}));
      }
#pragma unroll
      for (Real& element : x) element -= moments.pivot;
      if (pass != Pass::kApply) {
        row.run.fill_outside(x, 0);
        Real sums[] = {fold<Sum, kElements>(value), fold<Sum, kElements>(square)};
        team.template reduce<Sum>(sums);
        moments = Moments<Real>::around(moments.pivot, count, sums[0], sums[1]);
      }
#pragma unroll
      for (Real& element : x) element -= moments.offset;
    } else if (pass != Pass::kApply) {
      moments.squares = team.template reduce<Sum>(fold<Sum, kElements>(square));
    }
    if (pass == Pass::kMeasure) {
      if (walker.place.member == 0) row_parts[walker.place.block] = moments;
      return;
    }

    const Real rstd = moments.inverse_deviation(epsilon);
#pragma unroll
    for (int i = 0; i < kElements; ++i) x[i] = fma(x[i] * rstd, scale[i], bias[i]);
    activate(norm.affine.activation, x);
    if (norm.y) row.run.store(norm.y, x);

    if (walker.place.leads() && row.exists) {
      const Statistics& saved = norm.statistics;
      if (saved.rstd) saved.rstd.as<Real>()[row.index] = rstd;
      if (saved.pivot) saved.pivot.as<Real>()[row.index] = moments.pivot;
      if (saved.offset) saved.offset.as<Real>()[row.index] = moments.offset;
    }
  });
}

// Replaces the first part of each row with the moments of the whole row.
template <typename Real>
__global__ void merge_row_moments_kernel(TeamShape shape, Array parts, int parts_per_row) {
  Moments<Real>* row_parts = parts.as<Moments<Real>>() + int64_t{blockIdx.x} * parts_per_row;
  Team<Real> team(shape, 0);
  const Moments<Real> whole = merge_moments<Real>(
      [&](auto visit) {
        for (int i = threadIdx.x; i < parts_per_row; i += blockDim.x) visit(row_parts[i]);
      },
      [&](auto& values) { team.template reduce<Sum>(values); });
  if (threadIdx.x == 0) row_parts[0] = whole;
}

WalkChoices choose(const RowNormForward& norm, int chunk) {
  return {.elements = chunk == 2 ? 8 : 16, .max_block = 512, .stages = 3, .waves = 1};
}

template <typename F, int kElements>
void run(const RowNormForward& norm, WalkChoices choices, Array parts, cudaStream_t stream) {
  const auto kernel = row_norm_forward_kernel<F, kElements>;
  choices.elements = kElements;
  choices.max_block = std::min(choices.max_block, kMaxBlock<kElements>);
  const Walk walk =
      plan_walk(reinterpret_cast<const void*>(kernel), norm.shape, choices,
                {.chunk = F::kChunk, .arrays = norm.residual ? 2 : 1, .reduces_rows = true});
  const auto run_pass = [&](Pass pass) {
    launch(kernel, walk.blocks(), walk.block(), stream, norm, walk, pass, parts);
  };
  if (!walk.splits_rows()) return run_pass(Pass::kWhole);

  require(walk.team.blocks <= max_row_parts(norm.shape), "the launch plan splits rows too finely");
  run_pass(Pass::kMeasure);
  const TeamShape merger = {walk.team.blocks > 256 ? 1024 : kWarp, 1, 1, false};
  launch(merge_row_moments_kernel<typename F::Real>, norm.shape.groups * norm.shape.rows,
         {merger.threads}, stream, merger, parts, walk.team.blocks);
  run_pass(Pass::kApply);
}

}  // namespace

void row_norm_forward(const RowNormForward& norm, Scratch scratch, cudaStream_t stream) {
  const Array parts = RowNormForwardScratch(scratch, norm.shape, compute_dtype(norm.x.dtype)).parts;
  const bool wide_total = norm.residual && norm.total.dtype == DType::kFloat32;
  const int chunk = wide_total ? 4 : chunk_size({norm.x, norm.residual, norm.y});
  const WalkChoices choices = tuned("row_norm_forward", choose(norm, chunk));
  with_format(chunk, [&]<typename F>(F) {
    if constexpr (F::kChunk > 2) {
      if (choices.elements >= 32) return run<F, 32>(norm, choices, parts, stream);
      if (choices.elements >= 24) return run<F, 24>(norm, choices, parts, stream);
      if (choices.elements >= 16) return run<F, 16>(norm, choices, parts, stream);
    }
    run<F, 8>(norm, choices, parts, stream);
  });
}

}  // namespace jax_norms

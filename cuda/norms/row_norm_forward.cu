// The forward pass as a walk, so that each parameter is read once for many rows.
#include "norms/row_norm_forward.cuh"

#include "common/row_walk.cuh"

namespace jax_norms {
namespace {

// A thread holds its columns' values, scales and, unless the norm is plain, biases.
template <int kElements, bool kPlain>
constexpr int kMaxBlock = kElements <= 24 || kPlain ? 512 : 384;

// The parts of split float32 rows are 6% slower with one block on a multiprocessor than with two.
template <typename F, bool kSplit>
constexpr int kMinBlocks = kSplit && std::is_same_v<F, Format<DType::kFloat32>> ? 2 : 0;

template <typename F, int kElements, bool kPlain, bool kSplit>
__global__ void __launch_bounds__(kMaxBlock<kElements, kPlain>, kMinBlocks<F, kSplit>)
    row_norm_forward_kernel(const __grid_constant__ Walk walk,
                            const __grid_constant__ RowNormForward norm, Pass split_pass,
                            Array parts) {
  const Pass pass = kSplit ? split_pass : Pass::kWhole;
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
  walker.columns().load(norm.affine.scale, 1, scale);
  if (!kPlain) walker.columns().load(norm.affine.bias, 0, bias);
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
      add_residual(norm, row.run, pass != Pass::kMeasure, x, residual);
    }

    Moments<Real>* row_parts = parts.as<Moments<Real>>() + row.index * walk.team.blocks;
    Moments<Real> moments;
    if (pass == Pass::kApply) {
      moments = row_parts[0];
#pragma unroll
      for (Real& value : x) value -= moments.pivot;
    } else {
      moments = measure(!kPlain && norm.centered, row.run, team, count, x);
    }
    if (pass == Pass::kMeasure) {
      if (walker.place.member == 0) row_parts[walker.place.block] = moments;
      return;
    }

    const Real rstd = moments.inverse_deviation(epsilon);
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      x[i] =
          kPlain ? x[i] * rstd * scale[i] : fma((x[i] - moments.offset) * rstd, scale[i], bias[i]);
    }
    if (!kPlain) activate(norm.affine.activation, x);
    if (norm.y) row.run.store(norm.y, x);
    if (walker.place.leads() && row.exists)
      save_statistics(norm.statistics, row.index, rstd, moments);
  });
}

// Replaces the first part of each row with the moments of the whole row.
template <typename Real>
__global__ void merge_row_moments_kernel(TeamShape shape, Array parts, int parts_per_row) {
  Moments<Real>* row_parts = parts.as<Moments<Real>>() + int64_t{blockIdx.x} * parts_per_row;
  Team<Real> team(shape, 0);
  const Moments<Real> whole = merge_moments<Real>(
      row_parts[0].pivot,
      [&](auto visit) {
        for (int i = threadIdx.x; i < parts_per_row; i += blockDim.x) visit(row_parts[i]);
      },
      [&](auto& values) { team.template reduce<Sum>(values); });
  if (threadIdx.x == 0) row_parts[0] = whole;
}

template <typename F, int kElements, bool kPlain = false, bool kSplit = false>
WalkVariant variant() {
  return {reinterpret_cast<const void*>(row_norm_forward_kernel<F, kElements, kPlain, kSplit>),
          kElements, kMaxBlock<kElements, kPlain>};
}

template <typename F>
void run(const RowNormForward& norm, Array parts, cudaStream_t stream) {
  WalkNeeds needs = {.name = "row_norm_forward",
                     .chunk = F::kChunk,
                     .arrays = norm.residual ? 2 : 1,
                     .reduces_rows = true,
                     .small_team_rows = 4,
                     .large_team_rows = norm.plain() ? 20 : 0};
  Walk walk;
  if constexpr (F::kChunk == 2) {
    walk = plan_walk(norm.shape, needs, {variant<F, 8>()});
  } else {
    walk = plan_walk(norm.shape, needs,
                     {variant<F, 16>(), variant<F, 24>(),
                      norm.plain() ? variant<F, 32, true>() : variant<F, 32>()});
  }
  if (!walk.splits_rows()) return walk.launch(stream, norm, Pass::kWhole, parts);

  needs.name = "row_norm_split";
  needs.reduces_rows = false;
  needs.small_team_rows = needs.large_team_rows = 0;
  walk = plan_walk(norm.shape, needs, {variant<F, 2 * F::kChunk, false, true>()});
  const TeamShape merger = plan_merge(walk);
  walk.launch(stream, norm, Pass::kMeasure, parts);
  launch(merge_row_moments_kernel<typename F::Real>, norm.shape.groups * norm.shape.rows,
         {merger.threads}, stream, merger, parts, walk.team.blocks);
  walk.launch(stream, norm, Pass::kApply, parts);
}

}  // namespace

void row_norm_forward(const RowNormForward& norm, Scratch scratch, cudaStream_t stream) {
  const Array parts = RowNormForwardScratch(scratch, norm.shape, compute_dtype(norm.x.dtype)).parts;
  if (row_norm_forward_small(norm, stream) || row_norm_forward_direct(norm, stream)) return;
  // The total needs no say: it has the dtype of x and the residual, or float32 if they differ.
  with_format({norm.x, norm.residual, norm.y}, [&]<typename F>(F) { run<F>(norm, parts, stream); });
}

}  // namespace jax_norms

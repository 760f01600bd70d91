// The forward pass in the fewest instructions: a team loads one row into registers and is done.
// It takes only widths that are whole chunks, and reads the parameters anew for each row. Blocks
// that start in order keep the accesses in flight close together, which on an H100 measured 4%
// faster than a walk.
#include <array>

#include "common/tuning.h"
#include "norms/row_norm_forward.cuh"

namespace jax_norms {
namespace {

constexpr int kMaxBlock = 512;
constexpr int kMaxChunks = 4;
constexpr int64_t kMaxRows = int64_t{1} << 31;

// The heavier instances leave room for only one of the largest blocks on a multiprocessor.
template <typename F, bool kPlain>
constexpr bool kLight = kPlain || F::kChunk == 4;

template <typename F, int kChunks, bool kPlain>
__global__ void __launch_bounds__(kMaxBlock, kLight<F, kPlain>&& kChunks == kMaxChunks ? 2 : 0)
    row_norm_direct_kernel(const TeamShape shape, typename F::Real epsilon,
                           typename F::Real scale_offset,
                           const __grid_constant__ RowNormForward norm) {
  using Real = typename F::Real;
  using Run = ChunkRun<F, kChunks>;
  const uint32_t member = threadIdx.x & ((1 << shape.member_bits) - 1);
  const uint32_t row = blockIdx.x * shape.per_block + (threadIdx.x >> shape.member_bits);
  const bool exists = row < static_cast<uint32_t>(norm.shape.rows);
  const uint32_t width = static_cast<uint32_t>(norm.shape.width) / F::kChunk * F::kChunk;
  const uint32_t column = member * F::kChunk;
  const Run run =
      Run::at(uint64_t{row} * width, column, shape.threads * F::kChunk, 0, exists ? width : 0);

  Bits bits[kChunks];
  run.load_bits(norm.x, bits);
  Real scale[F::kChunk], bias[F::kChunk];
  const auto load_parameters = [&](int chunk) {
    // Chunks past the row's end read its last entries, which is cheaper than a test.
    const uint32_t first = min(column + chunk * run.spacing, width - F::kChunk);
    load_entries<F>(norm.affine.scale.values.as<Real>() + first, scale);
    if (!kPlain && norm.affine.bias.values) {
      load_entries<F>(norm.affine.bias.values.as<Real>() + first, bias);
    }
  };
#pragma unroll
  for (Real& value : bias) value = 0;
  load_parameters(0);

  Real x[Run::kCount];
  if (norm.residual) {
    Bits residual_bits[kChunks];
    Real residual[Run::kCount];
    run.load_bits(norm.residual, residual_bits);
    unpack<F>(norm.x, bits, x);
    unpack<F>(norm.residual, residual_bits, residual);
    add_residual(norm, run, true, x, residual);
  } else {
    unpack<F>(norm.x, bits, x);
  }

  Team<Real, false> team(shape, 0);
  const Moments<Real> moments =
      measure(!kPlain && norm.centered, run, team, static_cast<Real>(width), x);
  const Real rstd = moments.inverse_deviation(epsilon);
#pragma unroll
  for (int i = 0; i < Run::kCount; ++i) {
    const int within = i % F::kChunk;
    if (i > 0 && within == 0) load_parameters(i / F::kChunk);
    const Real factor = scale[within] + scale_offset;
    x[i] =
        kPlain ? x[i] * rstd * factor : fma((x[i] - moments.offset) * rstd, factor, bias[within]);
  }
  if (!kPlain) activate(norm.affine.activation, x);
  run.store(norm.y, x);
  if (exists && member == 0) save_statistics(norm.statistics, row, rstd, moments);
}

// Chunks for each thread. `ideal` balances a thread's fixed costs against the rows in flight.
int choose_chunks(int64_t rows, int64_t row_chunks, int ideal) {
  // With few rows the time is all latency, so every row should start at once.
  const int64_t at_once =
      ceil_div(rows * row_chunks, current_device().multiprocessors * 2 * kMaxBlock);
  const int fewest = ceil_div(row_chunks, at_once < ideal ? kMaxBlock : kMaxBlock / 2);
  int best = std::clamp<int64_t>(std::min<int64_t>(at_once, ideal), std::min(fewest, kMaxChunks),
                                 kMaxChunks);
  if (at_once < ideal) return best;
  const auto slots = [&](int chunks) {
    return chunks * shape_team(ceil_div(row_chunks, chunks), kMaxBlock, 1, 1).threads;
  };
  for (int chunks = kMaxChunks; chunks >= std::max(fewest, 1); --chunks) {
    // Idle threads cost as much as busy ones, and fewer than 8 read only part of a cache line.
    const bool narrow = row_chunks < 8 * best && chunks < best && slots(chunks) <= slots(best);
    if (narrow || (chunks > 1 && slots(chunks) * 8 <= slots(best) * 7)) best = chunks;
  }
  return best;
}

template <typename F, bool kPlain>
bool run(const RowNormForward& norm, cudaStream_t stream) {
  using Real = typename F::Real;
  const auto [groups, rows, width] = norm.shape;
  const int64_t row_chunks = width / F::kChunk;
  constexpr bool light = kLight<F, kPlain>;
  const bool few = rows <= 2 * current_device().multiprocessors;
  const int max_chunks =
      tuned("row_norm_direct", "max_block", light || few ? kMaxBlock : kMaxBlock / 2) * kMaxChunks;
  if (width % F::kChunk != 0 || row_chunks > max_chunks || rows >= kMaxRows) return false;
  const int chunks =
      std::min(tuned("row_norm_direct", "chunks", choose_chunks(rows, row_chunks, light ? 2 : 4)),
               kMaxChunks);
  const TeamShape team = shape_team(ceil_div(row_chunks, chunks), kMaxBlock, 1, rows);
  require(team.blocks == 1, "the launch plan does not cover a row");
  const std::array kernels = {
      row_norm_direct_kernel<F, 1, kPlain>, row_norm_direct_kernel<F, 2, kPlain>,
      row_norm_direct_kernel<F, 3, kPlain>, row_norm_direct_kernel<F, 4, kPlain>};
  launch(kernels[chunks - 1], ceil_div(rows, team.per_block), {team.block_threads()}, stream, team,
         static_cast<Real>(norm.epsilon), static_cast<Real>(norm.affine.scale_offset), norm);
  return true;
}

}  // namespace

bool row_norm_forward_direct(const RowNormForward& norm, cudaStream_t stream) {
  if (norm.shape.groups > 1 || !norm.affine.scale.values || !norm.y) return false;
  return try_format({norm.x, norm.residual, norm.y}, [&]<typename F>(F) {
    return norm.plain() ? run<F, true>(norm, stream) : run<F, false>(norm, stream);
  });
}

}  // namespace jax_norms

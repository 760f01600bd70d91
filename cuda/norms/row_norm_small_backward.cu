// The backward pass of row_norm_small.cuh, in one launch.
#include <array>

#include "common/tuning.h"
#include "norms/row_norm_small.cuh"

namespace jax_norms {
namespace {

constexpr int kMaxRows = 32;  // One thread goes through all of a column.

struct SmallGradients {
  void *x, *d_y, *d_total;
  void *d_x, *d_residual;
  const float *scale, *rstd, *pivot, *offset;  // The last two are null for RMS norm.
  float *d_scale, *d_bias;
  uint32_t rows, width;
  float inverse_width, scale_offset;

  __device__ SetStatistics<float> statistics(uint32_t row) const {
    return {rstd[row], pivot ? pivot[row] : 0, pivot ? offset[row] : 0};
  }
};

// The gradient of the parameters in one column.
template <typename F>
__device__ __forceinline__ void sum_column(const SmallGradients& norm, uint32_t column) {
  using Element = Piece<F, false>;
  float products = 0, sum = 0;
#pragma unroll 4
  for (uint32_t row = 0; row < norm.rows; ++row) {
    Element x, d_y;
    x.start(norm.x, row * norm.width + column);
    d_y.start(norm.d_y, row * norm.width + column);
    const SetStatistics<float> statistics = norm.statistics(row);
    float value[1], g[1];
    x.read(value);
    d_y.read(g);
    products = fma(g[0], statistics.normalize(value[0]), products);
    sum += g[0];
  }
  if (norm.d_scale) norm.d_scale[column] = products;
  if (norm.d_bias) norm.d_bias[column] = sum;
}

// The blocks after those of the rows read the data again for the parameters' gradients, which is
// quicker than a second launch.
template <typename F, bool kChunked>
__global__ void __launch_bounds__(kMaxSmallBlock, 1)
    small_row_backward_kernel(const __grid_constant__ SmallGradients norm) {
  using P = Piece<F, kChunked>;
  if (blockIdx.x >= norm.rows) {
    const uint32_t column = (blockIdx.x - norm.rows) * blockDim.x + threadIdx.x;
    if (column < norm.width) sum_column<F>(norm, column);
    return;
  }
  const uint32_t pieces = norm.width / P::kCount, first = blockIdx.x * pieces;
  const SetStatistics<float> statistics = norm.statistics(blockIdx.x);
  // Calls `visit(piece, normalized, d_y * scale, d_total)`. A second pass reads from the L1 cache.
  const auto for_each_piece = [&](auto visit) {
#pragma unroll 1
    for (uint32_t column = threadIdx.x; column < pieces; column += blockDim.x) {
      P x, d_y, d_total;
      typename P::Values normalized, g, scale, residual;
      x.start(norm.x, first + column);
      d_y.start(norm.d_y, first + column);
      if (norm.d_total) d_total.start(norm.d_total, first + column);
      P::load_vector(norm.scale, column, scale);
      x.read(normalized);
      d_y.read(g);
      d_total.read(residual);
#pragma unroll
      for (int i = 0; i < P::kCount; ++i) {
        normalized[i] = statistics.normalize(normalized[i]);
        g[i] *= scale[i] + norm.scale_offset;
      }
      visit(first + column, normalized, g, residual);
    }
  };
  float sums[2] = {};
  for_each_piece([&](uint32_t, const auto& normalized, const auto& g, const auto&) {
    sums[0] += dot(g, normalized);
    sums[1] += fold<Sum, P::kCount>([&](int i) { return g[i]; });
  });
  sum_block(sums);
  const float slope = sums[0] * norm.inverse_width;
  const float mean = norm.pivot ? sums[1] * norm.inverse_width : 0;
  for_each_piece([&](uint32_t piece, const auto& normalized, auto& g, const auto& d_total) {
#pragma unroll
    for (int i = 0; i < P::kCount; ++i)
      g[i] = fma(statistics.rstd, fma(-slope, normalized[i], g[i] - mean), d_total[i]);
    P::store(norm.d_x, piece, g, norm.d_x);
    P::store(norm.d_residual, piece, g, norm.d_residual);
  });
}

template <typename F>
bool run(const RowNormBackward& norm, cudaStream_t stream) {
  const auto [groups, rows, width] = norm.shape;
  const int pieces = row_pieces(width, F::kChunk);
  if (pieces == 0 || rows > tuned("row_norm_small", "backward_rows", kMaxRows)) return false;
  const SmallGradients small = {
      .x = norm.x.data,
      .d_y = norm.d_y.data,
      .d_total = norm.d_total.data,
      .d_x = norm.d_x.data,
      .d_residual = norm.d_residual.data,
      .scale = norm.affine.scale.values.as<float>(),
      .rstd = norm.statistics.rstd.as<float>(),
      .pivot = norm.centered ? norm.statistics.pivot.as<float>() : nullptr,
      .offset = norm.statistics.offset.as<float>(),
      .d_scale = norm.d_scale.as<float>(),
      .d_bias = norm.d_bias.as<float>(),
      .rows = static_cast<uint32_t>(rows),
      .width = static_cast<uint32_t>(width),
      .inverse_width = static_cast<float>(1.0 / width),
      .scale_offset = static_cast<float>(norm.affine.scale_offset),
  };
  const int threads = std::min<int>(round_up(pieces, kWarp), kMaxSmallBlock);
  launch(pieces < width ? small_row_backward_kernel<F, true> : small_row_backward_kernel<F, false>,
         rows + (norm.d_scale || norm.d_bias ? ceil_div(width, threads) : 0), {threads}, stream,
         small);
  return true;
}

}  // namespace

bool row_norm_backward_small(const RowNormBackward& norm, cudaStream_t stream) {
  const bool bare = norm.affine.activation == Activation::kNone && norm.affine.scale.values;
  if (!bare || norm.shape.groups > 1) return false;
  return try_one_dtype({norm.x, norm.d_y, norm.d_total, norm.d_x, norm.d_residual},
                       [&]<typename F>(F) { return run<F>(norm, stream); });
}

}  // namespace jax_norms

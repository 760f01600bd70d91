// Layer and RMS norm of so few rows that the time goes into fetching code and arguments. A block
// takes one row of whole chunks, and the kernels have few options and only one dtype.
#include "device/columns.cuh"
#include "device/element.cuh"
#include "ops/norm/moments.cuh"
#include "ops/row_norm/problem.h"

namespace jax_norms::row_norm {
namespace {

constexpr int kMaxChunks = 4;  // For each thread.

// These fit the cache line that any launch fetches.
struct Forward {
  const Bits* x;
  Bits* y;
  const float* scale;
  float* rstd;
  uint32_t row_chunks;
  float inverse_width, epsilon, scale_offset;
};

struct Backward {
  const Bits *x, *d_y, *d_total;
  Bits *d_x, *d_residual;
  const float *scale, *rstd, *pivot, *offset;  // The last two are null for RMS norm.
  float *d_scale, *d_bias;
  uint32_t rows, width;
  float inverse_width, scale_offset;

  __device__ Normalizer<float> statistics(uint32_t row) const {
    return {rstd[row], pivot ? pivot[row] : 0, pivot ? offset[row] : 0};
  }
};

template <typename F>
__device__ __forceinline__ void load(const Bits* from, Bits& bits) {
  load_chunk<F>({}, reinterpret_cast<const char*>(from), bits);
}

// Plain RMS norm.
template <typename F, int kChunks>
__global__ void __launch_bounds__(kMaxLowLatencyBlock)
    few_rows_forward_kernel(const __grid_constant__ Forward norm) {
  const auto column = [](int c) { return threadIdx.x + c * blockDim.x; };
  const uint32_t first = blockIdx.x * norm.row_chunks;
  Bits bits[kChunks] = {};
  float x[kChunks * F::kChunk], scale[kChunks * F::kChunk];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (column(c) < norm.row_chunks) load<F>(norm.x + (first + column(c)), bits[c]);
    load_entries<F>(norm.scale + min(column(c), norm.row_chunks - 1) * F::kChunk,
                    scale + c * F::kChunk);
  }
  unpack<F>({}, bits, x);
  float squares[] = {dot(x, x)};
  BlockReducer().reduce<Sum>(squares);
  const float rstd = rsqrt(fma(squares[0], norm.inverse_width, norm.epsilon));
#pragma unroll
  for (int i = 0; i < kChunks * F::kChunk; ++i) x[i] = x[i] * rstd * (scale[i] + norm.scale_offset);
  pack<F>({}, x, bits);
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (column(c) < norm.row_chunks) norm.y[first + column(c)] = bits[c];
  }
  if (threadIdx.x == 0 && norm.rstd) norm.rstd[blockIdx.x] = rstd;
}

// The gradient of the parameters in one column.
template <typename F>
__device__ __forceinline__ void sum_column(const Backward& norm, uint32_t column) {
  float products = 0, sum = 0;
#pragma unroll 4
  for (uint32_t row = 0; row < norm.rows; ++row) {
    Loading<F> x, d_y;
    x.start({const_cast<Bits*>(norm.x)}, row * norm.width + column);
    d_y.start({const_cast<Bits*>(norm.d_y)}, row * norm.width + column);
    products = fma(d_y.value({}), norm.statistics(row).normalize(x.value({})), products);
    sum += d_y.value({});
  }
  if (norm.d_scale) norm.d_scale[column] = products;
  if (norm.d_bias) norm.d_bias[column] = sum;
}

// The blocks after those of the rows read the data again for the parameters' gradients, which is
// quicker than a second launch.
template <typename F>
__global__ void __launch_bounds__(kMaxLowLatencyBlock, 1)
    few_rows_backward_kernel(const __grid_constant__ Backward norm) {
  if (blockIdx.x >= norm.rows) {
    const uint32_t column = (blockIdx.x - norm.rows) * blockDim.x + threadIdx.x;
    if (column < norm.width) sum_column<F>(norm, column);
    return;
  }
  const uint32_t chunks = norm.width / F::kChunk, first = blockIdx.x * chunks;
  const Normalizer<float> statistics = norm.statistics(blockIdx.x);
  // Calls `visit(chunk, normalized, d_y * scale, d_total)`. A second pass reads from the L1 cache.
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 1
    for (uint32_t column = threadIdx.x; column < chunks; column += blockDim.x) {
      Bits x[1], d_y[1], d_total[1] = {};
      float normalized[F::kChunk], g[F::kChunk], scale[F::kChunk], residual[F::kChunk];
      load<F>(norm.x + (first + column), x[0]);
      load<F>(norm.d_y + (first + column), d_y[0]);
      if (norm.d_total) load<F>(norm.d_total + (first + column), d_total[0]);
      load_entries<F>(norm.scale + column * F::kChunk, scale);
      unpack<F>({}, x, normalized);
      unpack<F>({}, d_y, g);
      unpack<F>({}, d_total, residual);
#pragma unroll
      for (int i = 0; i < F::kChunk; ++i) {
        normalized[i] = statistics.normalize(normalized[i]);
        g[i] *= scale[i] + norm.scale_offset;
      }
      visit(first + column, normalized, g, residual);
    }
  };
  float sums[2] = {};
  for_each_chunk([&](uint32_t, const auto& normalized, const auto& g, const auto&) {
    sums[0] += dot(g, normalized);
    sums[1] += fold<Sum, F::kChunk>([&](int i) { return g[i]; });
  });
  BlockReducer().reduce<Sum>(sums);
  const float slope = sums[0] * norm.inverse_width;
  const float mean = norm.pivot ? sums[1] * norm.inverse_width : 0;
  for_each_chunk([&](uint32_t chunk, const auto& normalized, auto& g, const auto& d_total) {
#pragma unroll
    for (int i = 0; i < F::kChunk; ++i)
      g[i] = fma(statistics.rstd, fma(-slope, normalized[i], g[i] - mean), d_total[i]);
    Bits bits[1];
    pack<F>({}, g, bits);
    if (norm.d_x) norm.d_x[chunk] = bits[0];
    if (norm.d_residual) norm.d_residual[chunk] = bits[0];
  });
}

Refusal check_shape(RowsShape shape, int chunk) {
  if (shape.width % chunk != 0) return "the rows are not whole chunks";
  if (shape.width > kMaxLowLatencyBlock * kMaxChunks * chunk)
    return "a row does not fit the registers of a block";
  return shape.rows * shape.width >> 31 ? "there are too many rows" : kPlanned;
}

Refusal plan_forward(const RowNormForward& norm, Planner& planner) {
  if (const Refusal refusal = check_shape(norm.shape, planner.dtypes.chunk())) return refusal;
  const uint32_t chunks = norm.shape.width / planner.dtypes.chunk();
  const Forward arguments = {.x = norm.x.as<Bits>(),
                             .y = norm.y.as<Bits>(),
                             .scale = norm.affine.scale.values.as<float>(),
                             .rstd = norm.statistics.rstd.as<float>(),
                             .row_chunks = chunks,
                             .inverse_width = static_cast<float>(1.0 / norm.shape.width),
                             .epsilon = static_cast<float>(norm.epsilon),
                             .scale_offset = static_cast<float>(norm.affine.scale_offset)};
  const int own = chunks <= kMaxLowLatencyBlock ? 1 : kMaxChunks;
  with_uniform_format(planner.dtypes, [&]<typename F>(F) {
    planner.launch(
        own == 1 ? few_rows_forward_kernel<F, 1> : few_rows_forward_kernel<F, kMaxChunks>,
        {norm.shape.rows, round_up(ceil_div(chunks, own), kWarp)}, arguments);
  });
  return kPlanned;
}

Refusal plan_backward(const RowNormBackward& norm, Planner& planner) {
  if (const Refusal refusal = check_shape(norm.shape, planner.dtypes.chunk())) return refusal;
  const auto [segments, rows, width] = norm.shape;
  const Backward arguments = {.x = norm.x.as<Bits>(),
                              .d_y = norm.d_y.as<Bits>(),
                              .d_total = norm.d_total.as<Bits>(),
                              .d_x = norm.d_x.as<Bits>(),
                              .d_residual = norm.d_residual.as<Bits>(),
                              .scale = norm.affine.scale.values.as<float>(),
                              .rstd = norm.statistics.rstd.as<float>(),
                              .pivot = norm.centered ? norm.statistics.pivot.as<float>() : nullptr,
                              .offset = norm.statistics.offset.as<float>(),
                              .d_scale = norm.d_scale.as<float>(),
                              .d_bias = norm.d_bias.as<float>(),
                              .rows = static_cast<uint32_t>(rows),
                              .width = static_cast<uint32_t>(width),
                              .inverse_width = static_cast<float>(1.0 / width),
                              .scale_offset = static_cast<float>(norm.affine.scale_offset)};
  const int threads = whole_block(width / planner.dtypes.chunk(), kMaxLowLatencyBlock).threads;
  const int64_t blocks = rows + (norm.d_scale || norm.d_bias ? ceil_div(width, threads) : 0);
  with_uniform_format(planner.dtypes, [&]<typename F>(F) {
    planner.launch(few_rows_backward_kernel<F>, {blocks, threads}, arguments);
  });
  return kPlanned;
}

}  // namespace

const Family<RowNormForward> kLowLatencyForward = {"low_latency", "scale y", {}, plan_forward};
const Family<RowNormBackward> kLowLatencyBackward = {"low_latency", "scale", {}, plan_backward};

}  // namespace jax_norms::row_norm

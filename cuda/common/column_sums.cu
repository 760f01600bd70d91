#include "common/column_sums.h"

#include <algorithm>
#include <bit>

namespace jax_norms {
namespace {

constexpr int kMaxThreads = 1024;

// A block takes `columns` columns, and splits their rows among blockDim.x / columns threads each.
template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    sum_columns_kernel(RowsShape shape, ColumnSum first, ColumnSum second, int columns,
                       uint32_t tiles) {
  __shared__ Real shared[kMaxThreads / 2];
  const uint32_t tile = blockIdx.x % tiles, task = blockIdx.x / tiles;
  const ColumnSum sum = task < shape.groups ? first : second;
  const int64_t group = task < shape.groups ? task : task - shape.groups;
  const int64_t column = int64_t{tile} * columns + threadIdx.x % columns;
  const int lanes = blockDim.x / columns;

  Real total = 0;
  if (column < shape.width) {
    const Real* from = sum.partials.as<Real>() + group * shape.rows * shape.width + column;
#pragma unroll 8
    for (int row = threadIdx.x / columns; row < shape.rows; row += lanes) {
      total += from[row * shape.width];
    }
  }
  for (int half = blockDim.x / 2; half >= columns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shared[threadIdx.x - half] = total;
    __syncthreads();
    if (threadIdx.x < half) total += shared[threadIdx.x];
    __syncthreads();
  }
  if (threadIdx.x < columns && column < shape.width) {
    sum.total.as<Real>()[group * shape.width + column] = total;
  }
}

}  // namespace

void sum_columns(RowsShape shape, ColumnSum first, ColumnSum second, cudaStream_t stream) {
  if (!first.total) std::swap(first, second);
  if (!first.total) return;
  // The time is all latency, so a thread has about one batch of 8 loads.
  const int fewest_columns = std::bit_ceil<uint64_t>(std::min<int64_t>(shape.width, 8));
  const int lanes = std::min<int64_t>(std::bit_ceil<uint64_t>(ceil_div(shape.rows, 8)),
                                      kMaxThreads / fewest_columns);
  const int columns = std::max(fewest_columns, 256 / lanes);
  const uint32_t tiles = ceil_div(shape.width, columns);
  launch(
      first.total.dtype == DType::kFloat64 ? sum_columns_kernel<double> : sum_columns_kernel<float>,
      tiles * shape.groups * (second.total ? 2 : 1), {lanes * columns}, stream, shape, first,
      second, columns, tiles);
}

}  // namespace jax_norms

#include "common/column_sums.h"

#include <algorithm>
#include <bit>

#include "common/staging.cuh"

namespace jax_norms {
namespace {

constexpr int kMaxThreads = 1024;

constexpr int kBatch = 16;

// A block takes 2^column_bits columns, and splits the rows of each among several threads.
template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    sum_columns_kernel(RowsShape shape, ColumnSum first, ColumnSum second, uint32_t tiles,
                       int column_bits) {
  Real* shared = dynamic_shared<Real>();
  const uint32_t lanes = blockDim.x >> column_bits, lane = threadIdx.x >> column_bits;
  const uint32_t task = second.total ? blockIdx.x / 2 : blockIdx.x;
  const ColumnSum sum = second.total && blockIdx.x % 2 ? second : first;
  const uint32_t group = shape.groups == 1 ? 0 : task / tiles;
  const int64_t column =
      (int64_t{task - group * tiles} << column_bits) + threadIdx.x - (lane << column_bits);
  const int rows = column < shape.width ? shape.rows : 0;
  const Real* from = sum.partials.as<Real>() + group * shape.rows * shape.width + column;

  Real total = 0;
#pragma unroll 1
  for (int start = lane; start < rows; start += kBatch * lanes) {
    Real batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = start + i * lanes;
      batch[i] = row < rows ? from[row * shape.width] : 0;
    }
    total += fold<Sum, kBatch>([&](int i) { return batch[i]; });
  }
  shared[threadIdx.x] = total;
  __syncthreads();
  if (lane > 0 || rows == 0) return;
#pragma unroll 8
  for (int i = 1; i < lanes; ++i) total += shared[(i << column_bits) + threadIdx.x];
  sum.total.as<Real>()[group * shape.width + column] = total;
}

// A block adds one group's partial sums.
template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    sum_tiles_kernel(TeamShape shape, Array partials, int64_t tiles, Array totals) {
  const Real* from = partials.as<Real>() + blockIdx.x * tiles;
  Real own = 0;
  for (int64_t first = threadIdx.x; first < tiles; first += kBatch * blockDim.x) {
    own += fold<Sum, kBatch>(
        [&](int i) { return first + i * blockDim.x < tiles ? from[first + i * blockDim.x] : 0; });
  }
  const Real total = Team<Real, false>(shape, 0).template reduce<Sum>(own);
  if (threadIdx.x == 0) totals.as<Real>()[blockIdx.x] = total;
}

}  // namespace

void sum_tiles(int64_t groups, int64_t tiles, Array partials, Array totals, cudaStream_t stream) {
  const TeamShape team = whole_block(ceil_div(tiles, 4), kMaxThreads);
  launch(totals.dtype == DType::kFloat64 ? sum_tiles_kernel<double> : sum_tiles_kernel<float>,
         groups, {team.threads}, stream, team, partials, tiles, totals);
}

void sum_columns(RowsShape shape, ColumnSum first, ColumnSum second, cudaStream_t stream) {
  if (!first.total) std::swap(first, second);
  if (!first.total) return;
  // The time is all latency, so a thread has as few batches of loads as can be.
  const int lanes = std::min<int>(std::bit_ceil<uint64_t>(ceil_div(shape.rows, kBatch)), 128);
  const unsigned columns = std::clamp(kMaxThreads / lanes, 8, std::max(32, 128 / lanes)),
                 threads = lanes * columns;
  const uint32_t tiles = ceil_div(shape.width, columns);
  launch(
      first.total.dtype == DType::kFloat64 ? sum_columns_kernel<double> : sum_columns_kernel<float>,
      tiles * shape.groups * (second.total ? 2 : 1),
      {static_cast<int>(threads), static_cast<int>(threads) * bytes_of(first.total.dtype)}, stream,
      shape, first, second, tiles, std::countr_zero(columns));
}

}  // namespace jax_norms

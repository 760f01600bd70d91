// For layer and RMS norm of so few rows that the time goes into fetching code and arguments. A
// block takes one row, and the kernels have few options and only one dtype.
#pragma once

#include "common/columns.cuh"
#include "common/element.cuh"
#include "norms/moments.cuh"
#include "norms/row_norm.h"

namespace jax_norms {

constexpr int kMaxSmallBlock = 1024;

// A piece is what one access moves: a chunk, or an element if rows are not whole chunks.
template <typename F, bool kChunked>
class Piece {
 public:
  static constexpr int kCount = kChunked ? F::kChunk : 1;
  using Values = float[kCount];

  // It is 0 unless this is called.
  __device__ __forceinline__ void start(void* array, uint32_t index) {
    if (kChunked)
      load_chunk<F>({}, static_cast<const char*>(array) + size_t{index} * kChunkBytes, bits_[0]);
    if (!kChunked) element_.start({array}, index);
  }

  __device__ __forceinline__ void read(Values& values) const {
    if constexpr (kChunked) {
      unpack<F>({}, bits_, values);
    } else {
      values[0] = element_.value({});
    }
  }

  __device__ __forceinline__ static void store(void* array, uint32_t index, const Values& values,
                                               bool wanted) {
    if constexpr (kChunked) {
      Bits packed[1];
      pack<F>({}, values, packed);
      if (wanted)
        store_chunk<F>({}, static_cast<char*>(array) + size_t{index} * kChunkBytes, packed[0]);
    } else if (wanted) {
      store_element<F>({array}, index, values[0]);
    }
  }

  __device__ __forceinline__ static void load_vector(const float* vector, uint32_t index,
                                                     Values& values) {
    if (kChunked) load_entries<F>(vector + index * kCount, values);
    if (!kChunked) values[0] = __ldg(vector + index);
  }

 private:
  Bits bits_[1] = {};
  Loading<F> element_;
};

// The pieces in a row, or 0 if they are so many that other kernels are quicker.
inline int row_pieces(int64_t width, int chunk) {
  if (width % chunk != 0) return width <= 8 * kMaxSmallBlock ? width : 0;
  return width / chunk <= 4 * kMaxSmallBlock ? width / chunk : 0;
}

// A Team takes more instructions, which measured 0.2 microseconds longer with 16 warps. Two calls
// need a barrier between them.
template <int kSums>
__device__ __forceinline__ void sum_block(float (&sums)[kSums]) {
  __shared__ float by_warp[kSums][kWarp];
  const uint32_t lane = threadIdx.x % kWarp;
  reduce_lanes<Sum>(sums, kWarp);
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if (lane == 0) by_warp[i][threadIdx.x / kWarp] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = lane * kWarp < blockDim.x ? by_warp[i][lane] : 0;
  reduce_lanes<Sum>(sums, kWarp);
}

}  // namespace jax_norms

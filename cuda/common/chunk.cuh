// Moves data in chunks: aligned runs of elements that one access of up to 16 bytes can carry.
//
// Kernels are templates on the size of a chunk, and branch on each array's dtype as they run. The
// branch is uniform and covers several chunks, so it costs little, and three instances of a
// kernel serve every mix of dtypes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/array.h"

namespace jax_norms {

template <int kElements>
struct Format {
  static constexpr int kChunk = kElements;
  static constexpr uint32_t kWholeChunk = (1u << kChunk) - 1;
  using Real = std::conditional_t<kChunk == 2, double, float>;

  __device__ static int element_bytes(DType dtype) {
    return kChunk == 4 && dtype != DType::kFloat32 ? 2 : kChunkBytes / kChunk;
  }

  // Masks have one bit for each element of a thread's chunks, set if the element is in the row.
  __device__ static uint32_t chunk_mask(uint32_t mask, int chunk) {
    return mask >> chunk * kChunk & kWholeChunk;
  }

  // The mask of a chunk that starts at `column`, which may lie before or beyond the row.
  __device__ static uint32_t mask_at(int64_t column, int64_t width) {
    if (column >= width) return 0;
    const int before = column < 0 ? -column : 0;
    const int inside = width - column < kChunk ? width - column : kChunk;
    return ((1u << inside) - 1) >> before << before;
  }
};

// Calls `function` with the Format whose chunks have `size` elements.
template <typename Function>
auto with_format(int size, Function function) {
  if (size == 8) return function(Format<8>());
  if (size == 4) return function(Format<4>());
  return function(Format<2>());
}

// The bits of one chunk, as they lie in memory.
struct alignas(kChunkBytes) Bits {
  uint32_t words[4];
};

template <typename F, int kChunks>
__device__ __forceinline__ void unpack(DType dtype, const Bits (&bits)[kChunks],
                                       typename F::Real (&values)[kChunks * F::kChunk]) {
  constexpr int kCount = kChunks * F::kChunk;
  const auto word = [&](int i, int bytes) {
    return bits[i / F::kChunk].words[i % F::kChunk * bytes / 4];
  };
  if constexpr (F::kChunk == 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = __hiloint2double(bits[i / 2].words[i % 2 * 2 + 1], word(i, 8));
    }
  } else if (F::kChunk == 4 && dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __uint_as_float(word(i, F::kChunk == 4 ? 4 : 2));
  } else if (dtype == DType::kBFloat16) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      values[i] = __uint_as_float(word(i, 2) << 16);
      values[i + 1] = __uint_as_float(word(i, 2) & 0xffff0000u);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const uint32_t pair = word(i, 2);
      values[i] = __low2float(reinterpret_cast<const __half2&>(pair));
      values[i + 1] = __high2float(reinterpret_cast<const __half2&>(pair));
    }
  }
}

template <typename F, int kChunks>
__device__ __forceinline__ void pack(DType dtype,
                                     const typename F::Real (&values)[kChunks * F::kChunk],
                                     Bits (&bits)[kChunks]) {
  constexpr int kCount = kChunks * F::kChunk;
  const auto pack_pairs = [&](auto convert) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const auto pair = convert(values[i], values[i + 1]);
      bits[i / F::kChunk].words[i % F::kChunk / 2] = reinterpret_cast<const uint32_t&>(pair);
    }
  };
  if constexpr (F::kChunk == 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bits[i / 2].words[i % 2 * 2] = __double2loint(values[i]);
      bits[i / 2].words[i % 2 * 2 + 1] = __double2hiint(values[i]);
    }
  } else if (F::kChunk == 4 && dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits[i / F::kChunk].words[i % 4] = __float_as_uint(values[i]);
  } else if (dtype == DType::kBFloat16) {
    pack_pairs([](float a, float b) { return __floats2bfloat162_rn(a, b); });
  } else {
    pack_pairs([](float a, float b) { return __floats2half2_rn(a, b); });
  }
}

template <typename F>
__device__ __forceinline__ char* address_of(Array array, int64_t element) {
  return array.as<char>() + element * F::element_bytes(array.dtype);
}

// Writes the elements in `mask`, and no others: they belong to another row.
template <typename F>
__device__ __forceinline__ void store_chunk(Array array, int64_t element, const Bits& bits,
                                            uint32_t mask) {
  char* to = address_of<F>(array, element);
  const int bytes = F::element_bytes(array.dtype);
  const uint32_t* words = bits.words;
  if (mask == F::kWholeChunk) {
    if (bytes * F::kChunk == kChunkBytes) {
      *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
    } else {
      *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
    }
  } else if (mask != 0 && bytes == 2) {
#pragma unroll
    for (int i = 0; i < F::kChunk; ++i) {
      if (mask >> i & 1) reinterpret_cast<uint16_t*>(to)[i] = words[i / 2] >> i % 2 * 16;
    }
  } else if (mask != 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (mask >> (i * F::kChunk / 4) & 1) reinterpret_cast<uint32_t*>(to)[i] = words[i];
    }
  }
}

// Where a thread's chunks lie in an array: evenly spaced, the first at `element`.
template <typename F, int kChunks>
struct ChunkRun {
  using Real = typename F::Real;
  static constexpr int kCount = kChunks * F::kChunk;
  static_assert(kCount <= 32);
  static constexpr uint32_t kWhole = ~0u >> (32 - kCount);

  int64_t element;
  int spacing;
  uint32_t mask;

  __device__ bool has(int i) const { return mask >> i & 1; }

  __device__ __forceinline__ void store_bits(Array array, const Bits (&bits)[kChunks]) const {
    if (mask == kWhole) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        store_chunk<F>(array, element + c * spacing, bits[c], F::kWholeChunk);
      }
    } else {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        store_chunk<F>(array, element + c * spacing, bits[c], F::chunk_mask(mask, c));
      }
    }
  }

  __device__ __forceinline__ void store(Array array, const Real (&values)[kCount]) const {
    Bits bits[kChunks];
    pack<F>(array.dtype, values, bits);
    store_bits(array, bits);
  }

  // Replaces the values that are not in the row.
  __device__ __forceinline__ void fill_outside(Real (&values)[kCount], Real filler) const {
    if (mask == kWhole) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = has(i) ? values[i] : filler;
  }
};

}  // namespace jax_norms

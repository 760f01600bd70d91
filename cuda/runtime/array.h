// The vocabulary that handlers and kernels share: typed pointers and integer arithmetic.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cstdint>

namespace jax_norms {

enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

__host__ __device__ constexpr int bytes_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// The dtype of arithmetic, parameters and statistics for data of `dtype`.
constexpr DType compute_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Floating data in device memory, aligned to 16 bytes. Null stands for an absent operand or a
// result that nobody needs.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  template <typename T>
  __host__ __device__ T* as() const {
    return static_cast<T*>(data);
  }
};

// The first axis of every op's data counts segments: runs of rows that have parameters and sums of
// their own, as the examples under `vmap` may. This is a vector for each, in the compute dtype.
struct Parameter {
  Array values;
  int64_t segment_stride = 0;  // 0 when all segments share one vector.
};

struct RowsShape {
  int64_t segments, rows, width;
};

// Matrices whose columns are each reduced.
struct ColumnsShape {
  int64_t segments, samples, rows, columns;
};

// A chunk is the widest access that a thread can make.
constexpr int kChunkBytes = 16;

// Those of a call's large arrays.
struct DataTypes {
  DType first;
  bool mixed = false;

  // The elements in a chunk. Mixed arrays all go by float32's.
  int chunk() const { return kChunkBytes / bytes_of(mixed ? DType::kFloat32 : first); }
};

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

__host__ __device__ constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Powers of two, from 1.
constexpr int64_t floor_power(int64_t n) { return std::bit_floor<uint64_t>(n > 1 ? n : 1); }
constexpr int64_t ceil_power(int64_t n) { return std::bit_ceil<uint64_t>(n); }

}  // namespace jax_norms

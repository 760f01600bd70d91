// The vocabulary that handlers and kernels share: typed pointers and integer arithmetic.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>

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

// A vector of parameters for each group, in the compute dtype.
struct Parameter {
  Array values;
  int64_t group_stride = 0;  // 0 when all groups share one vector.
};

// Matrices whose columns are each reduced.
struct ColumnsShape {
  int64_t groups, samples, rows, columns;
};

// The widest access that a thread can make.
constexpr int kChunkBytes = 16;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

__host__ __device__ constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace jax_norms

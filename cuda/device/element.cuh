// Moves single elements.
#pragma once

#include "device/chunk.cuh"

namespace jax_norms {

// An element on its way from memory. `value` waits for it, so that comes when all are under way.
// It is 0 unless `start` is called.
template <typename F>
class Loading {
 public:
  using Real = typename F::Real;

  __device__ __forceinline__ void start(Array array, auto index) {
    if (F::element_bytes(array) > 2) wide_ = array.as<Real>()[index];
    if (F::element_bytes(array) == 2) narrow_ = array.as<uint16_t>()[index];
  }

  __device__ __forceinline__ Real value(Array array) const {
    // Converting in any case is quicker than a branch.
    const float half = __half2float(__ushort_as_half(narrow_));
    const float bfloat = __uint_as_float(narrow_ << 16);
    return F::element_bytes(array) > 2              ? wide_
           : F::dtype_of(array) == DType::kBFloat16 ? bfloat
                                                    : half;
  }

 private:
  // Loads of the two widths into one register would wait for each other.
  Real wide_ = 0;
  uint16_t narrow_ = 0;
};

template <typename F>
__device__ __forceinline__ typename F::Real element_at(Array array, int64_t index) {
  Loading<F> element;
  element.start(array, index);
  return element.value(array);
}

template <typename F>
__device__ __forceinline__ void store_element(Array array, auto index, typename F::Real value) {
  if (F::element_bytes(array) > 2) {
    array.as<typename F::Real>()[index] = value;
  } else {
    array.as<uint16_t>()[index] = F::dtype_of(array) == DType::kBFloat16
                                      ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                      : __half_as_ushort(__float2half_rn(value));
  }
}

template <typename Real>
__device__ __forceinline__ Real entry_or(Parameter parameter, int64_t vector, int64_t index,
                                         Real absent) {
  return parameter.values ? parameter.values.as<Real>()[vector * parameter.segment_stride + index]
                          : absent;
}

// The entries of neighbouring rows, which move in one access.
template <typename T, int kRows>
struct alignas(std::min<int>(kRows * sizeof(T), kChunkBytes)) RowEntries {
  T values[kRows];

  __device__ static RowEntries& at(const void* array, int64_t first_row) {
    return *reinterpret_cast<RowEntries*>(static_cast<T*>(const_cast<void*>(array)) + first_row);
  }
};

}  // namespace jax_norms

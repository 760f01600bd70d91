// What a handler sees of a custom call: its buffers, each checked as it is taken, and its options.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "common/array.h"
#include "common/scratch.h"
#include "xla/ffi/api/ffi.h"

namespace jax_norms {

using Dims = std::vector<int64_t>;

// Checks the length of an axis that a kernel reduces.
inline int64_t reducible(int64_t size) {
  require(size < int64_t{1} << 31, "at most 2^31 - 1 elements can be reduced together");
  return size;
}

// An operand or a result. Every accessor throws unless the buffer is as described.
class Buffer {
 public:
  Buffer(const char* name, xla::ffi::AnyBuffer buffer) : name_(name), buffer_(buffer) {}

  // Shape [0] marks an absent operand, or a result that nobody needs.
  bool absent() const;
  const Buffer& required() const;

  // The dimensions, none of them 0.
  template <size_t kRank>
  std::array<int64_t, kRank> dims() const {
    std::array<int64_t, kRank> result;
    std::copy_n(checked_dims(kRank), kRank, result.begin());
    return result;
  }

  DType dtype() const;

  // The accessors below give null for an absent buffer.
  Array exactly(const Dims& dims, DType dtype) const;
  // Any floating dtype whose arithmetic is done in `compute`.
  Array computed_in(const Dims& dims, DType compute) const;
  // [groups, width], or [1, width] for all groups.
  Parameter parameter(int64_t groups, int64_t width, DType compute) const;
  const int32_t* int32s(const Dims& dims) const;
  const uint8_t* bools(const Dims& dims) const;
  // Bytes, of any length.
  Scratch scratch() const;

 private:
  const int64_t* checked_dims(size_t rank) const;
  void* checked_data(const Dims& dims, xla::ffi::DataType type) const;
  [[noreturn]] void fail(const std::string& need) const;

  const char* name_;
  xla::ffi::AnyBuffer buffer_;
};

class Call {
 public:
  Call(cudaStream_t stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary options)
      : stream(stream), operands_(operands), results_(results), options_(options) {}

  // The next operand or result, in the call's order.
  Buffer operand(const char* name);
  Buffer result(const char* name);
  // Throws if any was not taken.
  void finish() const;

  template <typename T>
  T option(const char* name) const {
    auto value = options_.get<T>(name);
    if (!value) throw std::invalid_argument(std::string(name) + ": " + value.error().message());
    return *value;
  }

  // An option that is false if it is left out.
  bool flag(const char* name) const { return options_.contains(name) && option<bool>(name); }

  const cudaStream_t stream;

 private:
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  xla::ffi::Dictionary options_;
  size_t operands_taken_ = 0, results_taken_ = 0;
};

}  // namespace jax_norms

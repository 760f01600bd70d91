// What a handler sees of a custom call: its buffers, each checked as it is taken, and its options.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "plan/plan.h"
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
  Buffer(xla::ffi::DataType type, std::span<const int64_t> dims, void* data)
      : type_(type), dims_(dims), data_(data) {}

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
  // [segments, width], or [1, width] for all segments.
  Parameter parameter(int64_t segments, int64_t width, DType compute) const;
  int32_t* int32s(const Dims& dims) const;
  const uint8_t* bools(const Dims& dims) const;

 private:
  friend class Call;

  const int64_t* checked_dims(size_t rank) const;
  void* checked_data(const Dims& dims, xla::ffi::DataType type) const;
  [[noreturn]] void fail(const std::string& need) const;

  const char* name_ = nullptr;
  xla::ffi::DataType type_;
  std::span<const int64_t> dims_;
  void* data_;
};

// It is empty if it has any other type.
using Option = std::variant<std::monostate, bool, int64_t, double>;

// Takes from `scratch` what a call needs, given the shape of its first operand.
using ScratchSizer = void (*)(Scratch& scratch, const Dims& dims, DType compute);

// Comes from XLA when a program runs, or from Python to see the plan beforehand.
class Call {
 public:
  // The next operand or result, in the call's order.
  Buffer operand(const char* name) { return take(operands, operands_taken_, "operand", name); }
  Buffer result(const char* name) { return take(results, results_taken_, "result", name); }

  bool has_operand() const { return operands_taken_ < operands.size(); }

  // It is a feature of the call unless it has its `usual` value.
  template <typename T>
  T option(const char* name, T usual = {}) {
    const auto found = options.find(name);
    const T* value = found == options.end() ? nullptr : std::get_if<T>(&found->second);
    if (!value)
      throw std::invalid_argument(std::string(name) + " is missing or has the wrong type");
    if (*value != usual) planner.features.push_back(name);
    return *value;
  }

  // An option that may be left out.
  template <typename T>
  T option_or(const char* name, T usual) {
    return options.contains(name) ? option(name, usual) : usual;
  }

  // Takes the scratch memory, and throws if any other buffer was not taken. Every family of the op
  // must handle the `common` features. A handler may add a feature of its own.
  Planner& finish(Features common, const char* added = nullptr);

  std::vector<Buffer> operands, results;
  std::map<std::string_view, Option> options;
  ScratchSizer sizer;
  Planner planner;

 private:
  Buffer take(std::vector<Buffer>& buffers, size_t& taken, const char* kind, const char* name);

  size_t operands_taken_ = 0, results_taken_ = 0;
};

}  // namespace jax_norms

#include "common/call.h"

#include <algorithm>
#include <sstream>

namespace jax_norms {
namespace {

using xla::ffi::DataType;

// In the order of DType.
constexpr DataType kFloatingTypes[] = {DataType::F16, DataType::BF16, DataType::F32, DataType::F64};

template <typename Sizes>
std::string describe(DataType type, const Sizes& dims) {
  std::ostringstream text;
  text << type << "[";
  for (size_t i = 0; i < dims.size(); ++i) text << (i ? ", " : "") << dims[i];
  text << "]";
  return text.str();
}

}  // namespace

bool Buffer::absent() const {
  return buffer_.dimensions().size() == 1 && buffer_.dimensions()[0] == 0;
}

const Buffer& Buffer::required() const {
  if (absent()) fail("present");
  return *this;
}

DType Buffer::dtype() const {
  const auto* found = std::ranges::find(kFloatingTypes, buffer_.element_type());
  if (found == std::end(kFloatingTypes)) fail("F16, BF16, F32 or F64");
  return static_cast<DType>(found - kFloatingTypes);
}

Array Buffer::exactly(const Dims& dims, DType dtype) const {
  return {checked_data(dims, kFloatingTypes[static_cast<int>(dtype)]), dtype};
}

Array Buffer::computed_in(const Dims& dims, DType compute) const {
  return exactly(dims, !absent() && compute_dtype(dtype()) == compute ? dtype() : compute);
}

Parameter Buffer::parameter(int64_t groups, int64_t width, DType compute) const {
  const bool shared = absent() || dims<2>()[0] == 1;
  return {exactly({shared ? 1 : groups, width}, compute), shared ? 0 : width};
}

const int32_t* Buffer::int32s(const Dims& dims) const {
  return static_cast<const int32_t*>(checked_data(dims, DataType::S32));
}

const uint8_t* Buffer::bools(const Dims& dims) const {
  return static_cast<const uint8_t*>(checked_data(dims, DataType::PRED));
}

Scratch Buffer::scratch() const {
  const int64_t bytes = buffer_.element_count();
  return {checked_data({bytes}, DataType::U8), bytes};
}

const int64_t* Buffer::checked_dims(size_t rank) const {
  const auto dims = buffer_.dimensions();
  if (dims.size() != rank) fail("of rank " + std::to_string(rank));
  if (buffer_.element_count() == 0) fail("non-empty");
  return dims.begin();
}

void* Buffer::checked_data(const Dims& dims, DataType type) const {
  if (absent()) return nullptr;
  if (buffer_.element_type() != type || !std::ranges::equal(buffer_.dimensions(), dims)) {
    fail(describe(type, dims));
  }
  if (reinterpret_cast<uintptr_t>(buffer_.untyped_data()) % kChunkBytes != 0) {
    fail("aligned to 16 bytes");
  }
  return buffer_.untyped_data();
}

void Buffer::fail(const std::string& need) const {
  throw std::invalid_argument(std::string(name_) + " must be " + need + ", got " +
                              describe(buffer_.element_type(), buffer_.dimensions()));
}

Buffer Call::operand(const char* name) {
  auto buffer = operands_.get<xla::ffi::AnyBuffer>(operands_taken_++);
  if (!buffer) throw std::invalid_argument(std::string("the operand ") + name + " is missing");
  return {name, *buffer};
}

Buffer Call::result(const char* name) {
  auto buffer = results_.get<xla::ffi::AnyBuffer>(results_taken_++);
  if (!buffer) throw std::invalid_argument(std::string("the result ") + name + " is missing");
  return {name, **buffer};
}

void Call::finish() const {
  require(operands_taken_ == operands_.size(), "too many operands");
  require(results_taken_ == results_.size(), "too many results");
}

}  // namespace jax_norms

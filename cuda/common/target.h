// The table of FFI targets. Each handler file adds its own.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "common/call.h"
#include "common/device.h"

namespace jax_norms {

// Takes from `scratch` what a call needs, given the shape of its first operand.
using ScratchSizer = void (*)(Scratch& scratch, const Dims& dims, DType compute);

// The sizer for a Layout whose constructor takes the scratch, `kShape(dims)` and the dtype.
template <typename Layout, auto kShape>
void size_scratch(Scratch& scratch, const Dims& dims, DType compute) {
  Layout(scratch, kShape(dims), compute);
}

struct Target {
  XLA_FFI_Handler* handler;
  ScratchSizer sizer;  // Null if the target has no scratch result.
};

inline std::map<std::string, Target>& targets() {
  static std::map<std::string, Target> table;
  return table;
}

// Runs `body`, and turns what it throws into an error that names `context`.
template <typename Body>
xla::ffi::Error reporting_errors(const char* context, Body body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return xla::ffi::Error::InvalidArgument(std::string(context) + ": " + error.what());
  } catch (const std::exception& error) {
    return xla::ffi::Error::Internal(std::string(context) + ": " + error.what());
  }
}

// Every target's initialize stage, which XLA finishes on all GPUs before a program starts on any.
// Loading a kernel later could wait for a collective that is itself waiting for this GPU.
inline XLA_FFI_Error* handle_initialize(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static auto* handler = ffi::Ffi::BindInitialize()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs()
                             .To([](ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
                               return reporting_errors("jax_norms", current_device);
                             })
                             .release();
  return handler->Call(frame);
}

// Exported programs hold a target's name, buffers, options and scratch size. Needing more scratch,
// or changing any of the rest, takes a new version in the name, and the old name must keep working.
// A new `Call::flag` does not.
template <void (*kRun)(Call&)>
class Register {
 public:
  explicit Register(const char* name, ScratchSizer sizer = nullptr) {
    name_ = name;
    targets()[name] = {handle, sizer};
  }

 private:
  static XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
    namespace ffi = xla::ffi;
    static auto* handler = ffi::Ffi::Bind()
                               .Ctx<ffi::PlatformStream<cudaStream_t>>()
                               .RemainingArgs()
                               .RemainingRets()
                               .Attrs()
                               .To(run, {ffi::Traits::kCmdBufferCompatible})
                               .release();
    return handler->Call(frame);
  }

  static xla::ffi::Error run(cudaStream_t stream, xla::ffi::RemainingArgs operands,
                             xla::ffi::RemainingRets results, xla::ffi::Dictionary options) {
    return reporting_errors(name_, [&] {
      Call call(stream, operands, results, options);
      kRun(call);
    });
  }

  static inline const char* name_;
};

}  // namespace jax_norms

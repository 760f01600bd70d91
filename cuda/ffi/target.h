// The table of FFI targets. Each file of handlers adds its own.
#pragma once

#include <map>
#include <string>

#include "ffi/call.h"

namespace jax_norms {

// The sizer for a Layout whose constructor takes the scratch, `kShape(dims)` and the dtype.
template <typename Layout, auto kShape>
void size_scratch(Scratch& scratch, const Dims& dims, DType compute) {
  Layout(scratch, kShape(dims), compute);
}

struct Target {
  std::string name;
  Plan (*handler)(Call&);
  ScratchSizer sizer;  // Null if the target has no scratch result.
  XLA_FFI_Handler* execute;

  Plan plan(Call call, const Device& device, const Overrides& overrides) const;
};

inline std::map<std::string, Target>& targets() {
  static std::map<std::string, Target> table;
  return table;
}

// Every target's initialize stage, which XLA finishes on all GPUs before a program starts on any.
// Loading a kernel later could wait for a collective that is itself waiting for this GPU.
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame);

// The execute stage: it plans the call for the current GPU, and launches that plan.
xla::ffi::Ffi* bind_execute(const Target& target);

// Exported programs hold a target's name, buffers, options and scratch size. Needing more scratch,
// or changing any of the rest, takes a new version in the name, and the old name must keep working.
// An option or a last operand that may be left out does not.
template <Plan (*kHandler)(Call&)>
struct Register {
  explicit Register(const char* name, ScratchSizer sizer = nullptr) {
    static const Target& target = targets()[name] = {name, kHandler, sizer};
    targets()[name].execute = [](XLA_FFI_CallFrame* frame) {
      static const auto* bound = bind_execute(target);
      return bound->Call(frame);
    };
  }
};

}  // namespace jax_norms

#pragma once

#include <cstdint>

#include "common/error.h"

namespace jax_norms {

enum class Activation : int { kNone, kRelu, kSilu };

inline Activation to_activation(int64_t code) {
  require(code >= 0 && code <= 2, "activation must be 0 (none), 1 (ReLU) or 2 (SiLU)");
  return static_cast<Activation>(code);
}

}  // namespace jax_norms

// The Python module `jax_norms._native`. Its stub, _native.pyi, documents each function.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common/device.h"
#include "common/target.h"
#include "common/tuning.h"

namespace nb = nanobind;

namespace jax_norms {
namespace {

nb::dict handlers() {
  nb::dict capsules;
  for (const auto& [name, target] : targets()) {
    capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(target.handler));
  }
  return capsules;
}

std::optional<int64_t> scratch_bytes(const std::string& target, const Dims& dims, bool float64) {
  const ScratchSizer sizer = targets().at(target).sizer;
  if (!sizer) return std::nullopt;
  for (int64_t size : dims) require(size > 0, "dimensions must be positive");
  Scratch counter;
  sizer(counter, dims, float64 ? DType::kFloat64 : DType::kFloat32);
  return counter.used();
}

}  // namespace
}  // namespace jax_norms

NB_MODULE(_native, module) {
  module.def("handlers", jax_norms::handlers);
  module.def("scratch_bytes", jax_norms::scratch_bytes);
  module.def("diagnose_device", jax_norms::diagnose_device);
  module.def("override_plans", jax_norms::override_plans);
  module.attr("architectures") = jax_norms::compiled_architectures();
  module.attr("cuda_version") = CUDART_VERSION;
}

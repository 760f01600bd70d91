// The Python module `jax_norms._native`. Its stub, _native.pyi, documents each function.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common/device.h"
#include "common/target.h"
#include "common/tuning.h"

namespace nb = nanobind;

namespace jax_norms {
namespace {

nb::dict handlers() {
  nb::dict by_target;
  for (const auto& [name, target] : targets()) {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(handle_initialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(target.handler));
    by_target[name.c_str()] = stages;
  }
  return by_target;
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
  module.def("probe_driver", jax_norms::probe_driver);
  module.def("probe_device", jax_norms::probe_device, nb::call_guard<nb::gil_scoped_release>());
  module.def("override_plans", jax_norms::override_plans);
  module.attr("architectures") = jax_norms::compiled_architectures();
  module.attr("cuda_version") = CUDART_VERSION;
}

// Lets tests and the tuner replace the policy's choices. A plan derives its geometry from them, so
// an override changes the speed or fails the call, and nothing else.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "runtime/device.h"

namespace jax_norms {

// Launch parameters, for whichever family runs. plan/tuning.cc shows which family reads which.
struct Knobs {
  std::optional<int> batches, blocks, chunks, elements, iterations, max_block, max_cluster, ranks,
      resident_threads, stages, threads, variant, waves;
};

// Throws for an unknown name, or a value that is not positive.
Knobs parse_knobs(const std::map<std::string, int>& values);

struct Overrides {
  std::optional<std::string> forward, backward;  // The families that must run.
  std::optional<Device> device;                  // Stands in for the GPU when a call runs.
  Knobs knobs;
};

// They hold for the whole process.
Overrides current_overrides();
void replace_overrides(Overrides overrides);

}  // namespace jax_norms

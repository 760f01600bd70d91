// All that needs a GPU: asking about it, and launching.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <string>
#include <utility>

#include "runtime/device.h"

namespace jax_norms {

// Every kernel of the module, with its mangled name. It is complete once that has been imported.
std::map<const void*, const char*>& all_kernels();

// The first call for a GPU loads every kernel onto it, which may wait for all that runs there.
const Device& current_device();

// The same for any GPU. It touches no other.
Device query_device(int ordinal);

// The name and the description of an error, or nothing.
using CudaError = std::optional<std::pair<std::string, std::string>>;

// What keeps the runtime from starting. It creates no context.
CudaError probe_driver();

// What keeps the kernels from loading onto this GPU. It touches no other.
CudaError probe_device(int ordinal);

void launch_kernel(const void* kernel, LaunchShape shape, void** arguments, cudaStream_t stream);

}  // namespace jax_norms

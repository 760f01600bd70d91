// Facts about the current GPU, and kernel launches.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace jax_norms {

// Room for a kernel's static shared memory.
constexpr int kStaticSharedBytes = 4096;

struct Device {
  int multiprocessors;
  int shared_bytes;          // The most dynamic shared memory that one of our blocks may have.
  int max_cluster;           // 1 where the GPU, or the code compiled for it, has no clusters.
  int bytes_per_nanosecond;  // The memory's peak rate, or 0 if the driver does not say.
  bool cooperative;          // Whether it can promise that a launch's blocks are all resident.
};

// The first call for a GPU loads every kernel onto it, which may wait for all that runs there.
Device current_device();

// The name and the description of an error, or nothing.
using CudaError = std::optional<std::pair<std::string, std::string>>;

// What keeps the runtime from starting. It creates no context.
CudaError probe_driver();

// What keeps the kernels from loading onto this GPU. It touches no other.
CudaError probe_device(int ordinal);

// The architectures that this module was compiled for, as CMake names them.
const char* compiled_architectures();

struct BlockShape {
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;
};

// How many blocks of `kernel` the current GPU runs at once.
int64_t resident_blocks(const void* kernel, BlockShape block);

void launch_untyped(const void* kernel, int64_t blocks, BlockShape block, cudaStream_t stream,
                    void** arguments);

template <typename... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, BlockShape block, cudaStream_t stream,
            Arguments... arguments) {
  void* pointers[] = {&arguments...};
  launch_untyped(reinterpret_cast<const void*>(kernel), blocks, block, stream, pointers);
}

}  // namespace jax_norms

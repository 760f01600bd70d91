#include "common/device.h"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "common/error.h"
#include "common/team.h"
#include "common/tuning.h"

namespace jax_norms {
namespace {

// Never launched: its attributes tell which code, if any, the driver chose for a GPU.
__global__ void probe_kernel() {}

// Every kernel of the module. It is complete once the module has been imported.
std::vector<const void*>& all_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// Remembers the driver's answers, which cost more than a launch does.
template <typename Key, typename Value>
class Memo {
 public:
  // `compute` runs unlocked, and so maybe twice. The driver may make it wait for a collective,
  // whose other GPU's thread must not then wait for this one.
  template <typename Compute>
  Value get(const Key& key, Compute compute) {
    {
      std::shared_lock lock(mutex_);
      if (auto found = values_.find(key); found != values_.end()) return found->second;
    }
    const Value value = compute();
    std::lock_guard lock(mutex_);
    return values_.emplace(key, value).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, Value> values_;
};

int current_ordinal() {
  int ordinal;
  check_cuda(cudaGetDevice(&ordinal), "finding the current GPU");
  return ordinal;
}

int attribute(cudaDeviceAttr which, int ordinal) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, which, ordinal), "querying the GPU");
  return value;
}

// The result points to `teamwork`. A launch has clusters or is cooperative, never both.
cudaLaunchConfig_t configure(int64_t blocks, BlockShape block, cudaLaunchAttribute& teamwork) {
  require(blocks <= std::numeric_limits<int>::max(), "the input needs more than 2^31 - 1 blocks");
  if (block.cooperative) {
    teamwork.id = cudaLaunchAttributeCooperative;
    teamwork.val.cooperative = 1;
  } else {
    teamwork.id = cudaLaunchAttributeClusterDimension;
    teamwork.val.clusterDim = {static_cast<unsigned>(block.cluster), 1, 1};
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(block.threads);
  config.dynamicSmemBytes = block.shared_bytes;
  config.attrs = &teamwork;
  config.numAttrs = block.cluster > 1 || block.cooperative;
  return config;
}

void load_kernels(int shared_bytes) {
  for (const void* kernel : all_kernels()) {
    cudaFuncAttributes code;
    check_cuda(cudaFuncGetAttributes(&code, kernel), "loading the kernels");
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "raising a kernel's shared memory limit");
  }
}

// The most blocks in a cluster, even if each needs a whole multiprocessor. A slice of a GPU, under
// MIG or MPS, may have room for fewer than the GPU has.
int query_max_cluster(int ordinal, int shared_bytes) {
  cudaFuncAttributes code;
  check_cuda(cudaFuncGetAttributes(&code, probe_kernel), "loading the kernels");
  if (code.ptxVersion < 90 || !attribute(cudaDevAttrClusterLaunch, ordinal)) return 1;
  cudaLaunchAttribute unused;
  const cudaLaunchConfig_t config = configure(kMaxCluster, {kWarp, shared_bytes}, unused);
  int blocks;
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&blocks, probe_kernel, &config),
             "querying the size of clusters");
  return std::clamp(blocks, 1, kMaxCluster);
}

Device prepare_device(int ordinal) {
  const int shared_bytes =
      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal) - kStaticSharedBytes;
  load_kernels(shared_bytes);
  // Drivers before 12.3 do not know this attribute, and so cannot rule MPS out.
  int shared_by_mps;
  if (cudaDeviceGetAttribute(&shared_by_mps, cudaDevAttrMpsEnabled, ordinal) != cudaSuccess) {
    cudaGetLastError();
    shared_by_mps = true;
  }
  return {
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, ordinal),
      .shared_bytes = shared_bytes,
      .max_cluster = query_max_cluster(ordinal, shared_bytes),
      .bytes_per_nanosecond =
          static_cast<int>(int64_t{attribute(cudaDevAttrMemoryClockRate, ordinal)} *
                           attribute(cudaDevAttrGlobalMemoryBusWidth, ordinal) / 4'000'000),
      // Under MPS other processes hold multiprocessors, and the conditional nodes of CUDA graphs
      // refuse cooperative launches.
      .cooperative = attribute(cudaDevAttrCooperativeLaunch, ordinal) && !shared_by_mps,
  };
}

int64_t query_resident_blocks(const void* kernel, BlockShape block) {
  const Device device = current_device();
  int count;
  if (block.cluster > 1) {
    cudaLaunchAttribute cluster;
    const cudaLaunchConfig_t config = configure(block.cluster, block, cluster);
    check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &config), "querying occupancy");
    return int64_t{count} * block.cluster;
  }
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, block.threads,
                                                           block.shared_bytes),
             "querying occupancy");
  return int64_t{count} * device.multiprocessors;
}

CudaError describe(cudaError_t status) {
  cudaGetLastError();
  if (status == cudaSuccess) return std::nullopt;
  return std::pair(cudaGetErrorName(status), cudaGetErrorString(status));
}

}  // namespace

Device current_device() {
  static Memo<int, Device> devices;
  const int ordinal = current_ordinal();
  Device device = devices.get(ordinal, [&] { return prepare_device(ordinal); });
  device.max_cluster = std::min(device.max_cluster, tuned("device", "max_cluster", kMaxCluster));
  return device;
}

CudaError probe_driver() {
  int count;
  return describe(cudaGetDeviceCount(&count));
}

CudaError probe_device(int ordinal) {
  // On the caller's thread, restoring its current GPU would create a context there: on GPU 0, if
  // that thread never chose one.
  CudaError error;
  std::thread([&] {
    const cudaError_t status = cudaSetDevice(ordinal);
    cudaFuncAttributes code;
    error = describe(status == cudaSuccess ? cudaFuncGetAttributes(&code, probe_kernel) : status);
  }).join();
  return error;
}

const char* compiled_architectures() { return JAX_NORMS_ARCHITECTURES; }

int64_t resident_blocks(const void* kernel, BlockShape block) {
  static Memo<std::tuple<int, const void*, int, int, int>, int64_t> counts;
  return counts.get({current_ordinal(), kernel, block.threads, block.shared_bytes, block.cluster},
                    [&] { return query_resident_blocks(kernel, block); });
}

void launch_untyped(const void* kernel, int64_t blocks, BlockShape block, cudaStream_t stream,
                    void** arguments) {
  cudaLaunchAttribute teamwork;
  cudaLaunchConfig_t config = configure(blocks, block, teamwork);
  config.stream = stream;
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace jax_norms

// nvcc's start-up code announces each kernel to the runtime with this function, and the runtime has
// no way to list them. So the linker sends those calls through here (--wrap in CMakeLists.txt).
extern "C" void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*,
                                              uint3*, dim3*, dim3*, int*);

extern "C" void __wrap___cudaRegisterFunction(void** binary, const char* kernel, char* entry,
                                              const char* name, int thread_limit, uint3* thread,
                                              uint3* block, dim3* block_size, dim3* grid_size,
                                              int* warp_size) {
  jax_norms::all_kernels().push_back(kernel);
  __real___cudaRegisterFunction(binary, kernel, entry, name, thread_limit, thread, block,
                                block_size, grid_size, warp_size);
}

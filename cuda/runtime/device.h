// What a plan may know about a GPU. Nothing here needs one.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace jax_norms {

constexpr int kWarp = 32;
constexpr int kMaxCluster = 8;            // The largest that every GPU with clusters can run.
constexpr int kStaticSharedBytes = 4096;  // Room for a kernel's static shared memory.
constexpr int kMaxClusteredBlocks = 8;    // On one multiprocessor.

struct Device {
  std::string name;
  int multiprocessors;
  int resident_threads, resident_blocks, resident_shared_bytes;  // On one multiprocessor.
  int shared_bytes;          // The most dynamic shared memory that one of our blocks may have.
  int max_cluster;           // 1 where the GPU, or the code compiled for it, has no clusters.
  int bytes_per_nanosecond;  // The memory's peak rate, or 0 if the driver does not say.
  bool cooperative;          // Whether it can promise that a launch's blocks are all resident.
  bool wgmma;                // Whether it runs code compiled for sm_90a, which only Hopper does.
  // A cluster must lie within one GPC, so some multiprocessors go unused. This has the clusters
  // that run at once, by the blocks that fit a multiprocessor and by the cluster's size.
  int resident_clusters[kMaxClusteredBlocks + 1][kMaxCluster + 1];
};

struct LaunchShape {
  int64_t blocks, threads;
  int64_t shared_bytes = 0;
  int64_t cluster = 1;
  bool cooperative = false;
};

// How many such blocks run at once, given the threads on a multiprocessor that the kernel's launch
// bounds leave registers for.
int64_t resident_blocks(const Device& device, LaunchShape shape, int bounded_threads);

// One GPU of each generation, and a slice of one.
std::map<std::string, Device> described_devices();

}  // namespace jax_norms

// Communication between the blocks of a cluster.
#pragma once

#include <cstdint>

namespace jax_norms {

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Waits for the end of the phase with this parity, on Hopper or later.
__device__ __forceinline__ void await_barrier(uint32_t barrier, uint32_t parity) {
  uint32_t arrived;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(arrived)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!arrived);
}

// Lets the blocks of a cluster write into each other's shared memory. The cluster's own barrier
// would do, but it also waits for every outstanding store to global memory.
class ClusterMailbox {
 public:
  // Every thread of the cluster calls `open` and, before the first exchange, `await_peers`.
  __device__ void open() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      for (uint64_t& barrier : barriers_) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&barrier)));
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  __device__ void await_peers() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  // Writes `value` to `slot` as block `peer` sees it.
  template <typename Real>
  __device__ void send(int round, int peer, Real* slot, Real value) {
#if __CUDA_ARCH__ >= 900
    const uint32_t to = in_block(slot, peer), barrier = in_block(&barriers_[round & 1], peer);
    if constexpr (sizeof(Real) == 4) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
          "f"(value), "r"(barrier)
          : "memory");
    } else {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(to),
          "d"(value), "r"(barrier)
          : "memory");
    }
#endif
  }

  // Waits until this block has been sent `bytes` in this round.
  __device__ void receive(int round, int bytes) {
#if __CUDA_ARCH__ >= 900
    const uint32_t barrier = shared_address(&barriers_[round & 1]);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(bytes)
                   : "memory");
    }
    await_barrier(barrier, round >> 1 & 1);
#endif
  }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t in_block(const void* pointer, int peer) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(peer));
    return address;
  }
#endif

  uint64_t barriers_[2];
};

// Lets the blocks of a cluster read tables in each other's shared memory. Every thread of all
// `blocks` blocks makes the same calls.
class SharedTables {
 public:
  __device__ explicit SharedTables(int blocks) : clustered_(blocks > 1) {}

  // Waits for the tables to be written, then calls `reader`, which may use `peer_value`.
  template <typename Reader>
  __device__ __forceinline__ void read(Reader reader) const {
    if (!clustered_) __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (clustered_) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
    reader();
#if __CUDA_ARCH__ >= 900
    if (clustered_) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // A block must not exit while another may still be reading its table.
  __device__ void close() const {
#if __CUDA_ARCH__ >= 900
    if (clustered_) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

 private:
  const bool clustered_;
};

// What block `peer` of `blocks` has in the place of `own`.
template <typename Real>
__device__ __forceinline__ Real peer_value(const Real& own, int peer, int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) return *static_cast<const Real*>(__cluster_map_shared_rank(&own, peer));
#endif
  return own;
}

}  // namespace jax_norms

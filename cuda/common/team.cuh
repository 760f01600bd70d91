// The one reduction under every op: across a warp, then a block, then a cluster. The order of
// operations depends on the team's shape alone, so results repeat bit for bit.
#pragma once

#include "common/math.cuh"
#include "common/team.h"

namespace jax_norms {

struct Sum {
  template <typename Real>
  __device__ Real operator()(Real a, Real b) const {
    return a + b;
  }
  template <typename Real>
  static constexpr Real kIdentity = 0;
};

// Ignores NaN.
struct Max {
  template <typename Real>
  __device__ Real operator()(Real a, Real b) const {
    return fmax(a, b);
  }
  template <typename Real>
  static constexpr Real kIdentity = -kInfinity<Real>;
};

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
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
    uint32_t arrived;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "  selp.u32 %0, 1, 0, p; }"
          : "=r"(arrived)
          : "r"(barrier), "r"(round >> 1 & 1)
          : "memory");
    } while (!arrived);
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

// Combines neighbouring runs of `lanes` lanes, rounded up to a power of two.
template <typename Op, typename Real, int kCount>
__device__ __forceinline__ void reduce_lanes(Real (&values)[kCount], int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (Real& value : values) value = Op()(value, __shfl_xor_sync(~0u, value, distance));
  }
}

// Where a thread stands in its team.
struct TeamPlace {
  int member;      // Among the team's threads in this block.
  int team;        // Among the block's teams.
  int block;       // Among the team's blocks.
  uint32_t squad;  // Which set of blocks this is, counting those that share rows as one.

  __device__ explicit TeamPlace(TeamShape shape) {
    const bool packed = shape.per_block > 1;
    member = packed ? threadIdx.x & (shape.threads - 1) : threadIdx.x;
    team = packed ? threadIdx.x >> (__ffs(shape.threads) - 1) : 0;
    squad = shape.blocks == 1 ? blockIdx.x : blockIdx.x / shape.blocks;
    block = blockIdx.x - squad * shape.blocks;
  }

  __device__ bool leads() const { return member == 0 && block == 0; }
};

// Every thread of the block, and of the cluster, makes the same calls, and all get the result.
template <typename Real>
class Team {
 public:
  __device__ Team(TeamShape shape, int block) : shape_(shape), block_(block) {
    if (shape_.clustered) storage().mailbox.open();
  }

  template <typename Op, int kCount>
  __device__ __forceinline__ void reduce(Real (&values)[kCount]) {
    static_assert(kCount <= kMaxValues);
    reduce_lanes<Op>(values, shape_.threads);
    if (shape_.threads <= kWarp) return;

    // Rounds alternate between two sets of slots, so that one barrier a round is enough.
    Storage& shared = storage();
    auto& by_warp = shared.by_warp[round_ & 1];
    if (threadIdx.x % kWarp == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) by_warp[i][threadIdx.x / kWarp] = values[i];
    }
    __syncthreads();
    gather<Op>(values, by_warp, shape_.threads / kWarp);

    if (shape_.clustered) {
      auto& by_block = shared.by_block[round_ & 1];
      if (!peers_ready_) shared.mailbox.await_peers();
      peers_ready_ = true;
      if (threadIdx.x < shape_.blocks) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          shared.mailbox.send(round_, threadIdx.x, &by_block[i][block_], values[i]);
        }
      }
      shared.mailbox.receive(round_, shape_.blocks * kCount * sizeof(Real));
      gather<Op>(values, by_block, shape_.blocks);
    }
    round_ = (round_ + 1) & 3;
  }

  template <typename Op>
  __device__ __forceinline__ Real reduce(Real value) {
    Real values[] = {value};
    reduce<Op>(values);
    return values[0];
  }

 private:
  static constexpr int kMaxValues = 3;

  struct Storage {
    Real by_warp[2][kMaxValues][kWarp];
    Real by_block[2][kMaxValues][kMaxCluster];
    ClusterMailbox mailbox;
  };

  __device__ static Storage& storage() {
    __shared__ Storage shared;
    return shared;
  }

  // Combines the first `count` slots of each value.
  template <typename Op, int kCount, int kSlots>
  __device__ __forceinline__ static void gather(Real (&values)[kCount],
                                                const Real (&slots)[kMaxValues][kSlots],
                                                int count) {
    const int slot = threadIdx.x & ((1 << (32 - __clz(count - 1))) - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = slot < count ? slots[i][slot] : Op::template kIdentity<Real>;
    }
    reduce_lanes<Op>(values, count);
  }

  const TeamShape shape_;
  const int block_;
  int round_ = 0;
  bool peers_ready_ = false;
};

// Combines a thread's own terms, in four chains so that they need not wait for each other.
template <typename Op, int kCount, typename Term>
__device__ __forceinline__ auto fold(Term term) {
  static_assert(kCount % 4 == 0);
  decltype(term(0)) chains[] = {term(0), term(1), term(2), term(3)};
#pragma unroll
  for (int i = 4; i < kCount; ++i) chains[i % 4] = Op()(chains[i % 4], term(i));
  return Op()(Op()(chains[0], chains[1]), Op()(chains[2], chains[3]));
}

}  // namespace jax_norms

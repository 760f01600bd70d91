// The one reduction under every op: across a warp, then a block, then a cluster. The order of
// operations depends on the team's shape alone, so results repeat bit for bit.
#pragma once

#include "common/cluster.cuh"
#include "common/device.h"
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

// Combines neighbouring runs of `lanes` lanes, a power of two that is at least kFewest.
template <typename Op, int kFewest = kMinTeam, typename Real, int kCount>
__device__ __forceinline__ void reduce_lanes(Real (&values)[kCount], int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
#pragma unroll
    for (Real& value : values) {
      // Shuffling in any case is quicker than a branch.
      const Real other = __shfl_xor_sync(~0u, value, distance);
      if (distance < kFewest || distance < lanes) value = Op()(value, other);
    }
  }
}

// Sums a power of two of values across runs of at least as many lanes, halving the values at each
// step. A lane ends with the total of value `scattered_index()`.
template <unsigned kCount>
__device__ int scattered_index() {
  return __brev(threadIdx.x) >> std::integral_constant<int, 32 - std::countr_zero(kCount)>::value;
}

template <typename Real, int kCount>
__device__ __forceinline__ Real sum_and_scatter(Real (&values)[kCount], int lanes) {
#pragma unroll
  for (int distance = 1, half = kCount / 2; half > 0; distance *= 2, half /= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= half) break;
      const Real given = __shfl_xor_sync(~0u, upper ? values[i] : values[i + half], distance);
      values[i] = (upper ? values[i + half] : values[i]) + given;
    }
  }
#pragma unroll 1
  for (int distance = kCount; distance < lanes; distance *= 2) {
    values[0] += __shfl_xor_sync(~0u, values[0], distance);
  }
  return values[0];
}

// Where a thread stands in its team.
struct TeamPlace {
  int member;      // Among the team's threads in this block.
  int team;        // Among the block's teams.
  int block;       // Among the team's blocks.
  uint32_t squad;  // Which set of blocks this is, counting those that share rows as one.

  __device__ explicit TeamPlace(TeamShape shape) {
    member = threadIdx.x & ((1 << shape.member_bits) - 1);
    team = threadIdx.x >> shape.member_bits;
    squad = shape.blocks == 1 ? blockIdx.x : blockIdx.x / shape.blocks;
    block = blockIdx.x - squad * shape.blocks;
  }

  __device__ bool leads() const { return member == 0 && block == 0; }
};

// Every thread of the block, and of the cluster, makes the same calls, and all get the result.
// Without kClusters the team is at most a block, and the code is shorter.
template <typename Real, bool kClusters = true, int kFewest = kMinTeam>
class Team {
 public:
  __device__ Team(TeamShape shape, int block) : shape_(shape), block_(block) {
    if (clustered()) storage().mailbox.open();
  }

  template <typename Op, int kCount>
  __device__ __forceinline__ void reduce(Real (&values)[kCount]) {
    static_assert(kCount <= kMaxValues);
    reduce_lanes<Op, kFewest>(values, shape_.threads);
    if (shape_.threads <= kWarp) return;
    reduce_warps<Op>(values);
    if (clustered()) reduce_blocks<Op>(values);
    // Rounds alternate between two sets of slots, so that one barrier a round is enough.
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

  struct alignas(4 * sizeof(Real)) Quad {
    Real slots[4];
  };

  struct Storage {
    Quad by_warp[2][kMaxValues][kWarp / 4];
    Real by_block[2][kMaxValues][kMaxCluster];
    ClusterMailbox mailbox;
  };

  __device__ static Storage& storage() {
    __shared__ Storage shared;
    return shared;
  }

  __device__ bool clustered() const { return kClusters && shape_.clustered; }

  // Slots are read four at a time, so the last warp pads its quad.
  template <typename Op, int kCount>
  __device__ __forceinline__ void reduce_warps(Real (&values)[kCount]) const {
    auto& quads = storage().by_warp[round_ & 1];
    const int warps = static_cast<uint32_t>(shape_.threads) / kWarp;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    if (lane == 0 || (warp == warps - 1 && warp % 4 + lane < 4)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        reinterpret_cast<Real*>(quads[i])[warp + lane] =
            lane == 0 ? values[i] : Op::template kIdentity<Real>;
      }
    }
    __syncthreads();
    const auto combined = [&](int i, int index) {
      const Quad quad = quads[i][index];
      return Op()(Op()(quad.slots[0], quad.slots[1]), Op()(quad.slots[2], quad.slots[3]));
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = combined(i, 0);
#pragma unroll 1
    for (int index = 1; index * 4 < warps; ++index) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = Op()(values[i], combined(i, index));
    }
  }

  template <typename Op, int kCount>
  __device__ __forceinline__ void reduce_blocks(Real (&values)[kCount]) {
    ClusterMailbox& mailbox = storage().mailbox;
    auto& slots = storage().by_block[round_ & 1];
    if (!peers_ready_) mailbox.await_peers();
    peers_ready_ = true;
    if (threadIdx.x < shape_.blocks) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        mailbox.send(round_, threadIdx.x, &slots[i][block_], values[i]);
    }
    mailbox.receive(round_, shape_.blocks * kCount * sizeof(Real));
    const int slot = threadIdx.x % kMaxCluster;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = slot < shape_.blocks ? slots[i][slot] : Op::template kIdentity<Real>;
#pragma unroll
      for (int distance = 1; distance < kMaxCluster; distance *= 2) {
        values[i] = Op()(values[i], __shfl_xor_sync(~0u, values[i], distance));
      }
    }
  }

  const TeamShape shape_;
  const int block_;
  int round_ = 0;
  bool peers_ready_ = false;
};

constexpr int kMaxInterleaved = 4;

// Like Team, for a block of whole warps that holds 2^team_bits teams, at most kMaxInterleaved.
// Neighbouring threads are in different teams, so that they can read neighbouring columns.
template <typename Real>
class InterleavedTeams {
 public:
  __device__ explicit InterleavedTeams(int team_bits) : team_bits_(team_bits) {}

  template <typename Op, int kCount>
  __device__ __forceinline__ void reduce(Real (&values)[kCount]) {
    static_assert(kCount <= kMaxValues);
    auto& slots = by_warp()[round_++ & 1];
    const int lane = threadIdx.x % kWarp, count = blockDim.x / kWarp << team_bits_;
    reduce_in_warp<Op>(values);
    if (blockDim.x == kWarp) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane >> team_bits_ == 0) slots[i][(threadIdx.x / kWarp << team_bits_) + lane] = values[i];
      values[i] = Op::template kIdentity<Real>;
    }
    __syncthreads();
#pragma unroll 2
    for (int slot = lane; slot < count; slot += kWarp) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = Op()(values[i], slots[i][slot]);
    }
    reduce_in_warp<Op>(values);
  }

 private:
  static constexpr int kMaxValues = 2;

  __device__ static auto& by_warp() {
    __shared__ Real slots[2][kMaxValues][kWarp * kMaxInterleaved];
    static_assert(sizeof(slots) <= kStaticSharedBytes);
    return slots;
  }

  template <typename Op, int kCount>
  __device__ __forceinline__ void reduce_in_warp(Real (&values)[kCount]) const {
#pragma unroll 1
    for (int distance = 1 << team_bits_; distance < kWarp; distance *= 2) {
#pragma unroll
      for (Real& value : values) value = Op()(value, __shfl_xor_sync(~0u, value, distance));
    }
  }

  const int team_bits_;
  int round_ = 0;
};

// Combines a thread's own terms, in two chains so that they need not wait for each other.
template <typename Op, int kCount, typename Term>
__device__ __forceinline__ auto fold(Term term) {
  if (kCount == 1) return term(0);
  decltype(term(0)) chains[] = {term(0), term(1)};
#pragma unroll
  for (int i = 2; i < kCount; ++i) chains[i % 2] = Op()(chains[i % 2], term(i));
  return Op()(chains[0], chains[1]);
}

template <typename Real, int kCount>
__device__ __forceinline__ Real dot(const Real (&a)[kCount], const Real (&b)[kCount]) {
  return fold<Sum, kCount>([&](int i) { return a[i] * b[i]; });
}

}  // namespace jax_norms

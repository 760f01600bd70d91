// The mainloop of a product `a @ b` of row-major bfloat16 matrices on Hopper's tensor cores. It
// leaves each tile of the result in float32 registers, and an epilogue decides what becomes of it.
// With kTransposed, memory holds the transpose of `b`, as it does for an embedding table. That is a
// template parameter because a branch in the kernel lengthens the loop and makes an epilogue spill.
//
// In each block, a producer warpgroup fills a ring of stages in shared memory through TMA. Two
// consumer warpgroups take the tiles in turn, so that one multiplies while the other runs its
// epilogue (CUTLASS calls this the ping-pong schedule). The blocks of a cluster have different rows
// of `a` and the same columns of `b`, so each loads its share of `b` for all of them.
//
// This is raw PTX and not CUTLASS because one tile shape of one dtype takes about a dozen
// instructions, and the epilogues reduce along rows straight from the accumulators, which would be
// custom code in CUTLASS too. Every build from source would pay for a large template library.
#pragma once

#include "device/staging.cuh"
#include "device/tensor_cores.cuh"
#include "layouts/matmul_scheduler.cuh"

namespace jax_norms::matmul {

constexpr int kBlockRows = kTileRows / kClusterBlocks, kWarpRows = 16;
constexpr int kConsumers = 2, kConsumerWarps = kWarpgroup / kWarp;
constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kStages = 5, kStageDepth = kBoxColumns;  // Depth is along the contracted axis.
// One block loads this many rows of `b`, or this many columns if `b` is transposed.
constexpr int kDepthShare = kStageDepth / kClusterBlocks;
constexpr int kColumnShare = kTileColumns / kClusterBlocks;
constexpr int kColumnBoxes = kTileColumns / kBoxColumns;
constexpr int kBoxAlignment = 8 * kBoxRowBytes;  // The period of the swizzle, in bytes.

// A consumer's part of a tile. It fills four fifths of its registers, because a larger tile takes
// fewer loads for each multiplication.
constexpr int kFragments = kBlockRows / kFragmentRows;
using Accumulators = Fragment[kFragments];
static_assert(kFragments == 2 && kTileColumns == kFragmentColumns);

// The slices of both operands that one step of the mainloop multiplies.
struct Stage {
  char a[kBlockRows][kBoxRowBytes];
  union {
    char b[kColumnBoxes][kStageDepth][kBoxRowBytes];
    char b_transposed[kTileColumns][kBoxRowBytes];
  };
};

struct SharedStorage {
  Stage stages[kStages];
  char output[kConsumers * kConsumerWarps][kWarpRows][kBoxRowBytes];  // One box for each warp.
  Barrier full[kStages], empty[kStages];
  Barrier turn[kConsumers];  // A phase ends when that consumer may start its next tile.
};

// A position in the ring of stages. The parity changes with each lap.
struct PipelineState {
  uint32_t stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }

  __device__ void skip(uint32_t steps) {
    parity ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

// The part of a tile that one warp hands to the epilogue: kWarpRows rows of each fragment.
// `Fragment` says which of their values each lane holds. Four lanes share four rows.
struct WarpTile {
  uint32_t first_row;
  int column_tile, lane;
  uint32_t output_box;  // The address of the warp's box in SharedStorage::output.
  const TensorMap& output;

  __device__ int first_column() const { return column_tile * kTileColumns; }

  // Returns the upper (0) or the lower (1) of this lane's rows in a fragment. It may lie beyond the
  // matrix.
  __device__ uint32_t row(int fragment, int half) const {
    return first_row + fragment * kFragmentRows + lane / 4 + 8 * half;
  }

  // Each lane owns one of its four rows, so that one access of the warp serves all 32. These return
  // that row, and the lane that owns any of the four.
  __device__ uint32_t own_row() const { return row(lane / 2 % 2, lane % 2); }
  __device__ int owner(int fragment, int half) const { return lane / 4 * 4 + 2 * fragment + half; }

  // Starts storing one box of a fragment's columns to `output`. `pairs` holds 16-bit values in the
  // order of the fragment, two to a word. The whole warp must call it.
  __device__ __forceinline__ void store(int fragment, int box,
                                        const uint32_t (&pairs)[kBoxColumns / 4]) const {
    if (lane == 0) await_boxes_read();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxColumns / 16; ++i) {
      const int swizzled_chunk = (2 * i + lane / kWarpRows) ^ lane % 8;
      store_matrices(output_box + lane % kWarpRows * kBoxRowBytes + swizzled_chunk * kChunkBytes,
                     &pairs[4 * i]);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane != 0) return;
    store_box(output, first_row + fragment * kFragmentRows, first_column() + box * kBoxColumns,
              output_box);
  }
};

// The producer's part of one tile: refills each stage as soon as the cluster's consumers free it.
template <bool kTransposed>
__device__ __forceinline__ void load_tile(SharedStorage& shared, PipelineState& state, int steps,
                                          const TensorMap& a, const TensorMap& b, int row_tile,
                                          int column_tile) {
  const int block = blockIdx.x % kClusterBlocks;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance()) {
    Stage& stage = shared.stages[state.stage];
    Barrier& full = shared.full[state.stage];
    shared.empty[state.stage].wait(state.parity ^ 1);
    full.arrive_expecting(sizeof(Stage));
    load_box(shared_address(stage.a), a, row_tile * kTileRows + block * kBlockRows,
             step * kStageDepth, full);
    if constexpr (kTransposed) {
      multicast_box(shared_address(stage.b_transposed[block * kColumnShare]), b,
                    column_tile * kTileColumns + block * kColumnShare, step * kStageDepth, full,
                    kClusterBlocks);
    } else {
#pragma unroll
      for (int box = 0; box < kColumnBoxes; ++box) {
        multicast_box(shared_address(stage.b[box][block * kDepthShare]), b,
                      step * kStageDepth + block * kDepthShare,
                      column_tile * kTileColumns + box * kBoxColumns, full, kClusterBlocks);
      }
    }
  }
}

// A consumer's part of one tile: sets `sums` to the product of the next `steps` stages, and passes
// the turn on as soon as it has started the last of them.
template <bool kTransposed>
__device__ __forceinline__ void multiply_tile(SharedStorage& shared, PipelineState& state,
                                              int steps, Barrier& next_turn, int lane,
                                              Accumulators& sums) {
  // Every producer of the cluster writes into this block's stages, so each must be told.
  uint32_t previous = 0;
  const auto release_previous_stage = [&] {
    if (lane < kClusterBlocks) shared.empty[previous].arrive_at_peer(lane);
  };
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance()) {
    // This loop must be short, since the other consumer's epilogue competes for issue slots. The
    // shuffle lets the compiler keep the descriptors in uniform registers.
    const Stage& stage = shared.stages[__shfl_sync(~0u, state.stage, 0)];
    const uint32_t a = matrix_descriptor(shared_address(stage.a), 0);
    const uint32_t b =
        matrix_descriptor(shared_address(stage.b), kTransposed ? 0 : sizeof(stage.b[0]));
    shared.full[state.stage].wait(state.parity);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kStageDepth; k += 16) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        wgmma_async<kTransposed>(
            sums[i], a + (i * kFragmentRows * kBoxRowBytes + k * 2) / kChunkBytes,
            b + k * (kTransposed ? 2 : kBoxRowBytes) / kChunkBytes, step > 0 || k > 0);
      }
    }
    wgmma_commit();
    if (step == steps - 1 && lane == 0) next_turn.arrive();
    wgmma_wait<1>();
    if (step > 0) release_previous_stage();
    previous = state.stage;
  }
  wgmma_wait<0>();
#pragma unroll
  for (Fragment& fragment : sums) fence_accumulators(fragment);
  release_previous_stage();
}

// Computes the scheduler's tiles of `a @ b`. The boxes of `a` have kBlockRows rows, those of
// `output` have kWarpRows, and `map_of_b` describes `b`. An Epilogue has:
// - `begin(tile)`, which returns its state. It runs before the product, which hides its loads;
// - `apply(tile, state, index, fragment)` for each fragment, which it may change and store;
// - `finish(tile, state)` for any other stores, since `WarpTile::store` would wait for them.
template <typename Epilogue, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    matmul_kernel(const __grid_constant__ Epilogue epilogue,
                  const __grid_constant__ TileScheduler scheduler, int steps,
                  const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                  const __grid_constant__ TensorMap output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (!scheduler.has_tiles()) return;
  char* memory = dynamic_shared<char>();
  auto& shared =
      *reinterpret_cast<SharedStorage*>(memory + -shared_address(memory) % kBoxAlignment);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kClusterBlocks * kConsumerWarps);
    if (threadIdx.x < kConsumers) shared.turn[threadIdx.x].init(kConsumerWarps);
    fence_barrier_init();
  }
  __syncwarp();
  sync_cluster();

  // Both branches end at the cluster's barrier, because a block must not exit while another may
  // still arrive at its barriers.
  PipelineState state;
  if (threadIdx.x < kWarpgroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) {
      scheduler.for_each_tile([&](int row_tile, int column_tile) {
        load_tile<kTransposed>(shared, state, steps, a, b, row_tile, column_tile);
      });
    }
    __syncwarp();
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    // The shuffle tells the compiler that the whole warp has the same value.
    const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0) - kWarpgroup / kWarp;
    const int consumer = warp / kConsumerWarps, lane = threadIdx.x % kWarp;
    const uint32_t warp_row =
        blockIdx.x % kClusterBlocks * kBlockRows + warp % kConsumerWarps * kWarpRows;
    uint32_t tiles = 0;  // Both consumers' tiles count.
    scheduler.for_each_tile([&](int row_tile, int column_tile) {
      if (tiles++ % kConsumers != consumer) {
        state.skip(steps);
        return;
      }
      const WarpTile tile = {row_tile * kTileRows + warp_row, column_tile, lane,
                             shared_address(shared.output[warp]), output};
      auto epilogue_state = epilogue.begin(tile);
      // Left undefined, the sums would keep their registers throughout the epilogue.
      Accumulators sums = {};
      shared.turn[consumer].wait((tiles / kConsumers + 1) % 2);
      multiply_tile<kTransposed>(shared, state, steps, shared.turn[(consumer + 1) % kConsumers],
                                 lane, sums);
      // Moving the second fragment is cheaper than a second copy of the epilogue, which would
      // overflow the instruction cache.
#pragma unroll 1
      for (int fragment = 0;; ++fragment) {
        epilogue.apply(tile, epilogue_state, fragment, sums[0]);
        if (fragment == 1) break;
#pragma unroll
        for (int i = 0; i < kFragmentValues; ++i) sums[0][i] = sums[1][i];
      }
      epilogue.finish(tile, epilogue_state);
    });
    await_boxes_read();
    __syncwarp();
    sync_cluster();
  }
#else
  __trap();
#endif
}

// Returns the tensor map of `b`, which has the shape [depth, columns] unless it is transposed.
inline TensorMap map_of_b(void* data, int64_t depth, int64_t columns, bool is_transposed) {
  return is_transposed ? TensorMap(data, columns, depth, kColumnShare)
                       : TensorMap(data, depth, columns, kDepthShare);
}

// Returns a launch of `matmul_kernel` with as many clusters as can run at once and have a tile.
inline LaunchShape launch_shape(const Device& device, const TileScheduler& scheduler) {
  LaunchShape shape = {.threads = kThreads,
                       .shared_bytes = sizeof(SharedStorage) + kBoxAlignment,
                       .cluster = kClusterBlocks};
  shape.blocks = std::min(resident_blocks(device, shape, kThreads),
                          int64_t{kClusterBlocks} * scheduler.row_tiles * scheduler.column_tiles);
  return shape;
}

}  // namespace jax_norms::matmul

// The logits' product on Hopper's tensor cores, with the softmax in its epilogue.
//
// Exponentials need an offset near the row's peak before that is known. So a first sweep, over one
// tile of classes, takes their peak as the offset, and a second computes all. Where a row's true
// peak turns out too far above, a third computes its tile of rows again. It nearly always finds
// nothing to do, and the host never has to look.
//
// Staggering the two warpgroups to hide their epilogues, and storing without TMA, gained nothing.
#include <cuda_bf16.h>

#include "device/staging.cuh"
#include "device/tensor_cores.cuh"
#include "plan/tuning.h"

namespace jax_norms::linear_softmax {
namespace {

// The two blocks of a cluster have different rows, and each loads half of their classes for both.
// In a block, one warpgroup loads and two multiply.
constexpr int kCluster = 2, kConsumers = 2, kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kBlockRows = kLinearTileRows / kCluster, kWarpRows = 16;
constexpr int kConsumerWarps = kConsumers * kWarpgroup / kWarp;
constexpr int kDepth = kBoxColumns;  // Of the width, in one stage.
constexpr int kClassBoxes = kLinearTileClasses / kBoxColumns;
constexpr int kStages = 4;

// A peak this many bits above the offset gives 2^48, which leaves float32 room for the products.
constexpr float kMaxLeadBits = 48 + kOffsetBits;

struct Stage {
  char hidden[kBlockRows][kBoxRowBytes];
  char kernel[kClassBoxes][kDepth][kBoxRowBytes];
};

struct Shared {
  Stage stages[kStages];
  char exponentials[kConsumerWarps][kWarpRows][kBoxRowBytes];
  Barrier full[kStages], empty[kStages];
};
constexpr int kSwizzleBytes = 8 * kBoxRowBytes;  // Boxes must start at a multiple.

enum class Sweep { kSample, kAll, kRedo };

// The order in which clusters take tiles.
struct Schedule {
  Sweep sweep;
  uint32_t row_tiles, class_tiles, together;
  int depth_steps;
  float scale;  // Takes a logit to bits.
  int* redo;

  // Calls `visit(tile of rows, tile of classes)` for those of this cluster.
  __device__ __forceinline__ void for_each_tile(auto visit) const {
#pragma unroll 1
    for (uint32_t tile = blockIdx.x / kCluster; tile < row_tiles * class_tiles;
         tile += gridDim.x / kCluster) {
      const uint32_t first = tile / (together * class_tiles) * together;
      const uint32_t count = min(together, row_tiles - first), within = tile - first * class_tiles;
      const uint32_t rows = first + within % count;
      if (sweep != Sweep::kRedo || redo[rows]) visit(rows, within / count);
    }
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A place in the ring of stages.
struct Turn {
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ uint32_t parity() const { return count / kStages & 1; }
};

__device__ __forceinline__ void load_tiles(Shared& shared, const Schedule& schedule,
                                           const TensorMap& hidden, const TensorMap& kernel) {
  const int block = blockIdx.x % kCluster;
  Turn turn;
  schedule.for_each_tile([&](int row_tile, int class_tile) {
#pragma unroll 1
    for (int step = 0; step < schedule.depth_steps; ++step, ++turn.count) {
      Stage& stage = shared.stages[turn.stage()];
      Barrier& full = shared.full[turn.stage()];
      shared.empty[turn.stage()].wait(turn.parity() ^ 1);
      full.arrive_expecting(sizeof(Stage));
      load_box(shared_address(stage.hidden), hidden,
               row_tile * kLinearTileRows + block * kBlockRows, step * kDepth, full);
#pragma unroll
      for (int i = 0; i < kClassBoxes / kCluster; ++i) {
        const int box = block * (kClassBoxes / kCluster) + i;
        multicast_box(shared_address(stage.kernel[box]), kernel, step * kDepth,
                      class_tile * kLinearTileClasses + box * kBoxColumns, full, kCluster);
      }
    }
  });
}

// One warp's rows of the block's tiles.
template <bool kStores>
class Consumer {
 public:
  __device__ Consumer(Shared& shared, const LinearSoftmax& problem, const Schedule& schedule,
                      const TensorMap& exponentials)
      : shared_(shared), problem_(problem), schedule_(schedule), exponentials_(exponentials) {}

  __device__ __forceinline__ void run_tile(int row_tile, int class_tile) {
    const uint32_t first_row =
        row_tile * kLinearTileRows + blockIdx.x % kCluster * kBlockRows + warp_ * kWarpRows;
    const int first_class = class_tile * kLinearTileClasses;
    // Loaded now, so that they arrive during the product.
    Row rows[2] = {load_row(first_row + lane_ / 4), load_row(first_row + lane_ / 4 + 8)};
    multiply();
    exclude<0>(rows[0], first_class);
    exclude<1>(rows[1], first_class);
#pragma unroll
    for (int box = 0; box < kClassBoxes; ++box) {
      uint32_t pairs[kBoxColumns / 4];
#pragma unroll
      for (int k = 0; k < kBoxColumns / 4; ++k) {
        const float* logits = &logits_[box * kBoxColumns / 2 + 2 * k];
        pairs[k] = add_pair(rows[k % 2], logits[0], logits[1]);
      }
      if (kStores) store(pairs, first_row, first_class + box * kBoxColumns);
    }
    for (const Row& row : rows) finish(row, class_tile);
  }

 private:
  struct Row {
    uint32_t index;
    bool exists;
    int label = -1, classes = 0;
    float offset = 0;
    float peak = -kInfinity<float>, sum = 0;  // Without the label's.
  };

  __device__ __forceinline__ Row load_row(uint32_t index) const {
    Row row = {index, index < problem_.rows};
    if (!row.exists) return row;
    row.label = problem_.labels[index];
    row.classes = problem_.class_count ? problem_.class_count[index] : problem_.classes;
    if (schedule_.sweep != Sweep::kSample) row.offset = problem_.offset.as<float>()[index];
    return row;
  }

  __device__ __forceinline__ void multiply() {
    const auto release = [&](Turn turn) {
      if (lane_ < kCluster) shared_.empty[turn.stage()].arrive_in(lane_);
    };
#pragma unroll 1
    for (int step = 0; step < schedule_.depth_steps; ++step, ++turn_.count) {
      const Stage& stage = shared_.stages[turn_.stage()];
      const uint32_t hidden = shared_address(stage.hidden[warp_ / 4 * 4 * kWarpRows]);
      const uint64_t a = describe_operand(hidden, 0);
      const uint64_t b = describe_operand(shared_address(stage.kernel), sizeof(stage.kernel[0]));
      shared_.full[turn_.stage()].wait(turn_.parity());
      begin_products();
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) {
        // A descriptor counts addresses in chunks.
        multiply_async(logits_, a + k * 2 / kChunkBytes, b + k * kBoxRowBytes / kChunkBytes,
                       step > 0 || k > 0);
      }
      commit_products();
      await_products<1>();
      if (step > 0) release({turn_.count - 1});
    }
    await_products<0>();
    pin(logits_);
    release({turn_.count - 1});
  }

  // Picks the label's logit, and turns it and the padding into -inf. Few tiles have either.
  template <int kHalf>
  __device__ __forceinline__ void exclude(Row& row, int first_class) {
    int classes = min(max(row.classes, 0), static_cast<int>(problem_.classes));
    if (isnan(row.offset)) classes = row.offset = 0;
    const int own = first_class + lane_ % 4 * 2;
    const bool has_label = row.label >= first_class && row.label < classes &&
                           row.label - first_class < kLinearTileClasses;
    if (!has_label && classes - first_class >= kLinearTileClasses) return;
    const int label = has_label ? row.label - own : -1;
    float picked = 0;
#pragma unroll
    for (int k = 0; k < kLinearTileClasses / 4; ++k) {
      const int column = k / 2 * 8 + k % 2;
      float& logit = logits_[k / 2 * 4 + kHalf * 2 + k % 2];
      picked = column == label ? logit : picked;
      logit = column == label || column >= classes - own ? -kInfinity<float> : logit;
    }
    if (has_label && row.label / 2 % 4 == lane_ % 4 && schedule_.sweep == Sweep::kAll)
      problem_.picked.as<float>()[row.index] = picked;
  }

  // Returns their exponentials in bfloat16.
  __device__ __forceinline__ uint32_t add_pair(Row& row, float first, float second) const {
    const auto term = [&](float logit) {
      return fast_exp2(fma(logit - row.offset, schedule_.scale, -float{kOffsetBits}));
    };
    const float terms[] = {term(first), term(second)};
    row.peak = fmax(row.peak, fmax(first, second));
    row.sum += terms[0] + terms[1];
    const __nv_bfloat162 pair = __floats2bfloat162_rn(terms[0], terms[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }

  __device__ __forceinline__ void store(const uint32_t (&pairs)[kBoxColumns / 4], uint32_t row,
                                        int column) const {
    const uint32_t box = shared_address(shared_.exponentials[warp_]);
    if (lane_ == 0) await_boxes_read();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxColumns / 16; ++i) {
      const int chunk = 2 * i + lane_ / kWarpRows;
      store_matrices(box + lane_ % kWarpRows * kBoxRowBytes + (chunk ^ lane_ % 8) * kChunkBytes,
                     &pairs[4 * i]);
    }
    publish_to_tma();
    __syncwarp();
    if (lane_ == 0) store_box(exponentials_, row, column, box);
  }

  __device__ __forceinline__ void finish(const Row& row, int class_tile) const {
    float peak = row.peak, sum = row.sum;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      peak = fmax(peak, __shfl_xor_sync(~0u, peak, distance));
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
    if (!row.exists || lane_ % 4 != 0) return;
    if (schedule_.sweep == Sweep::kSample) {
      problem_.offset.as<float>()[row.index] = fmax(peak, kLowest<float>);
      problem_.picked.as<float>()[row.index] = -kInfinity<float>;
      if (row.index % kLinearTileRows == 0) schedule_.redo[row.index / kLinearTileRows] = false;
    } else {
      problem_.partials.as<float2>()[class_tile * problem_.rows + row.index] = {peak, sum};
    }
  }

  Shared& shared_;
  const LinearSoftmax& problem_;
  const Schedule& schedule_;
  const TensorMap& exponentials_;
  // The shuffle lets the compiler know that it is the same for a whole warp.
  const int warp_ = __shfl_sync(~0u, threadIdx.x / kWarp, 0) - kWarpgroup / kWarp;
  const int lane_ = threadIdx.x % kWarp;
  Turn turn_;
  Accumulators logits_ = {};  // Left undefined, they make nvcc 12.4 wait for every product.
};

#endif

template <bool kStores>
__global__ void __launch_bounds__(kThreads, 1)
    linear_softmax_kernel(const __grid_constant__ LinearSoftmax problem,
                          const __grid_constant__ Schedule schedule,
                          const __grid_constant__ TensorMap hidden,
                          const __grid_constant__ TensorMap kernel,
                          const __grid_constant__ TensorMap exponentials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (schedule.sweep == Sweep::kRedo) {
    bool any = false;
    for (uint32_t i = threadIdx.x; i < schedule.row_tiles; i += kThreads) any |= schedule.redo[i];
    if (!__syncthreads_or(any)) return;
  }
  char* memory = dynamic_shared<char>();
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % kSwizzleBytes);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].open(1);
    shared.empty[threadIdx.x].open(kCluster * kConsumerWarps);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  sync_cluster();

  if (threadIdx.x < kWarpgroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) load_tiles(shared, schedule, hidden, kernel);
    __syncwarp();
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer<kStores> consumer(shared, problem, schedule, exponentials);
    schedule.for_each_tile([&](int rows, int classes) { consumer.run_tile(rows, classes); });
    if (kStores) await_boxes_read();
    __syncwarp();
    sync_cluster();  // A block must not exit while the other may still arrive at its barriers.
  }
#else
  __trap();
#endif
}

// A lane for each row, and a warp for a share of its tiles.
constexpr int kMergeWarps = 32;

// Adds up each row's tiles, and asks for a redo if its exponentials are out of range.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_tiles_kernel(const __grid_constant__ LinearSoftmax problem,
                       const __grid_constant__ Schedule schedule) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t row = int64_t{blockIdx.x} * kWarp + lane;
  int& redo = schedule.redo[row / kLinearTileRows];
  if (schedule.sweep == Sweep::kRedo && !redo) return;

  float peak = kLowest<float>, sum = 0;
#pragma unroll 4
  for (uint32_t tile = warp; row < problem.rows && tile < schedule.class_tiles;
       tile += kMergeWarps) {
    const float2 partial = problem.partials.as<float2>()[tile * problem.rows + row];
    peak = fmax(peak, partial.x);
    sum += partial.y;
  }
  // Half of the warps at a time, to stay within kStaticSharedBytes.
  __shared__ float2 slots[kMergeWarps / 2][kWarp];
  for (int half = kMergeWarps / 2; half > 0; half /= 2) {
    if (warp >= half && warp < 2 * half) slots[warp - half][lane] = {peak, sum};
    __syncthreads();
    if (warp < half) {
      peak = fmax(peak, slots[warp][lane].x);
      sum += slots[warp][lane].y;
    }
    __syncthreads();
  }
  if (warp > 0 || row >= problem.rows) return;

  float& offset = problem.offset.as<float>()[row];
  if (schedule.sweep == Sweep::kRedo && isnan(offset)) return;
  const float picked = problem.picked.as<float>()[row];
  peak = fmax(peak, picked);
  const float lead = (peak - offset) * schedule.scale;
  const bool spoiled = isnan(sum) || isnan(picked) || isinf(peak);
  if (spoiled || lead > kMaxLeadBits) {
    offset = spoiled ? kNaN<float> : peak;
    redo = true;
  }
  problem.peak.as<float>()[row] = peak;
  problem.others.as<float>()[row] = spoiled ? kNaN<float> : sum * exp2f(kOffsetBits - lead);
}

Refusal plan(const LinearSoftmax& problem, Planner& planner) {
  const Device& device = planner.device;
  if (!device.wgmma || device.max_cluster < kCluster) return "it needs Hopper's tensor cores";
  if (problem.width % 8 != 0 || problem.classes % 8 != 0)
    return "the rows of a matrix are not multiples of 16 bytes";
  const int64_t row_tiles = ceil_div(problem.rows, kLinearTileRows);
  const int64_t class_tiles = ceil_div(problem.classes, kLinearTileClasses);
  if (row_tiles * class_tiles >= 1 << 30 || std::max(row_tiles, class_tiles) >= 1 << 22)
    return "there are too many tiles to count in 32 bits";

  const LinearSoftmaxScratch scratch(planner.scratch, problem.rows, DType::kFloat32);
  Schedule schedule = {.row_tiles = uint32_t(row_tiles),
                       .together = uint32_t(tuning::tile_rows_together(problem, planner)),
                       .depth_steps = int(ceil_div(problem.width, kDepth)),
                       .scale = float(kLog2E<double> / problem.temperature),
                       .redo = scratch.redo.as<int>()};
  for (Sweep sweep : {Sweep::kSample, Sweep::kAll, Sweep::kRedo}) {
    const bool samples = sweep == Sweep::kSample;
    schedule.sweep = sweep;
    schedule.class_tiles = samples ? 1 : class_tiles;
    LaunchShape shape = {
        .threads = kThreads, .shared_bytes = sizeof(Shared) + kSwizzleBytes, .cluster = kCluster};
    shape.blocks = std::min(resident_blocks(device, shape, kThreads),
                            kCluster * row_tiles * schedule.class_tiles);
    planner.launch(problem.exponentials && !samples ? linear_softmax_kernel<true>
                                                    : linear_softmax_kernel<false>,
                   shape, problem, schedule,
                   {problem.hidden.data, problem.rows, problem.width, kBlockRows},
                   {problem.kernel.data, problem.width, problem.classes, kDepth},
                   {problem.exponentials.data, problem.rows, problem.classes, kWarpRows});
    if (samples) continue;
    planner.launch(merge_tiles_kernel, {ceil_div(problem.rows, kWarp), kMergeWarps * kWarp},
                   problem, schedule);
  }
  return kPlanned;
}

}  // namespace

const Family<LinearSoftmax> kTensorCores = {.name = "tensor_cores", .plan = plan};

}  // namespace jax_norms::linear_softmax

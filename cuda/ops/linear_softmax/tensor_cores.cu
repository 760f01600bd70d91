// The softmax of the output layer on Hopper's tensor cores: the matrix product with the softmax
// epilogue, and the kernel that merges the statistics of each row's tiles.
//
// Stored exponentials need an offset near the row's maximum before that maximum is known. So a
// product on the first tile of classes estimates it, and a last one corrects the rows for which the
// estimate failed. That one nearly always finds nothing to do. It is launched in any case, so that
// the host never has to wait for a flag.
#include "ops/linear_softmax/softmax_epilogue.cuh"

namespace jax_norms::linear_softmax {
namespace {

// A row is computed again if its maximum is more than this many powers of 2 above its offset. Its
// exponentials then stay below 2^48, which leaves float32 room for the backward products.
constexpr float kMaxExcessBits = 48 + kOffsetBits;

constexpr int kMergeWarps = 32;

// Each block of the merge writes one byte of the flag of its row of tiles.
constexpr int kMergeBlocksInTile = kLinearTileRows / kWarp;
static_assert(kMergeBlocksInTile == sizeof(*SoftmaxCall::recompute));

// Combines the values that all warps of the block have in this lane.
template <typename T>
__device__ T across_warps(T value, auto combine) {
  T* slots = dynamic_shared<T>();
  __syncthreads();
  slots[threadIdx.x] = value;
  __syncthreads();
  value = slots[threadIdx.x % kWarp];
  for (int warp = 1; warp < kMergeWarps; ++warp)
    value = combine(value, slots[warp * kWarp + threadIdx.x % kWarp]);
  return value;
}

// Merges the statistics of each row's tiles. If a row's exponentials are out of range, it corrects
// the offset and flags the row of tiles. Each lane takes a row, and the warps share its tiles.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_tiles_kernel(const __grid_constant__ SoftmaxCall call, uint32_t class_tiles) {
  const LinearSoftmax& problem = call.problem;
  const Statistics &tiles = call.tiles, &merged = problem.statistics;
  const int64_t row = int64_t{blockIdx.x} * kWarp + threadIdx.x % kWarp;
  const bool exists = row < problem.rows;
  const auto for_each_tile = [&](auto visit) {
#pragma unroll 4
    for (uint32_t tile = threadIdx.x / kWarp; exists && tile < class_tiles; tile += kMergeWarps)
      visit(tile * problem.rows + row);
  };

  const int label = exists ? problem.labels[row] : -1;
  const int count = exists && problem.class_count ? problem.class_count[row] : kNoColumn;
  const bool has_label = label >= 0 && label < call.clamped(count);
  const float picked = has_label ? problem.picked[row] : -kInfinity<float>;
  float peak = fmax(picked, kLowest<float>);
  for_each_tile([&](int64_t at) { peak = fmax(peak, tiles.peak[at]); });
  peak = across_warps(peak, Max());

  float others = 0, moment = 0, mean = 0;
  int32_t key = picked == peak ? label : kNoColumn;
  if (problem.nan_is_max && isnan(picked)) key = label | kSignBit;
  for_each_tile([&](int64_t at) {
    const float rise = (peak - tiles.peak[at]) * call.inverse_temperature;
    const float factor = fast_exp(-rise), sum = tiles.others[at];
    others = fma(sum, factor, others);
    if (tiles.moment) moment += fma(sum, fmin(rise, kMaxGap<float>), tiles.moment[at]) * factor;
    if (tiles.mean) mean += tiles.mean[at];
    if (tiles.argmax && (tiles.peak[at] == peak || tiles.argmax[at] < 0))
      key = min(key, tiles.argmax[at]);
  });
  others = across_warps(others, Sum());
  if (tiles.moment) moment = across_warps(moment, Sum());
  if (tiles.mean) mean = across_warps(mean, Sum());
  if (tiles.argmax) key = across_warps(key, Min());
  if (threadIdx.x >= kWarp) return;

  bool recomputes = false;
  if (exists) {
    const bool non_finite = isnan(others) || isnan(picked) || isinf(peak);
    merged.peak[row] = peak;
    merged.others[row] = non_finite ? kNaN<float> : others;
    if (merged.moment) merged.moment[row] = non_finite ? kNaN<float> : moment;
    if (merged.mean) merged.mean[row] = mean;
    if (merged.argmax) merged.argmax[row] = key;
    problem.picked[row] = picked;
    recomputes = problem.offset &&
                 (non_finite || (peak - problem.offset[row]) * call.log2_scale > kMaxExcessBits);
    if (recomputes) problem.offset[row] = non_finite ? kNaN<float> : peak;
  }
  recomputes = __any_sync(~0u, recomputes);
  if (threadIdx.x == 0) reinterpret_cast<bool*>(call.recompute)[blockIdx.x] = recomputes;
}

// Adds a launch of the logits' product, over the scheduler's tiles, with the softmax epilogue.
template <Stored kStored, bool kMoment>
void launch_product(const SoftmaxCall& call, const matmul::TileScheduler& scheduler,
                    Planner& planner) {
  const LinearSoftmax& problem = call.problem;
  const Array output = kStored == Stored::kGaps ? problem.gaps : problem.exponentials;
  using Epilogue = SoftmaxEpilogue<kStored, kMoment>;
  planner.launch(
      problem.is_transposed ? matmul::matmul_kernel<Epilogue, true>
                            : matmul::matmul_kernel<Epilogue, false>,
      matmul::launch_shape(planner.device, scheduler), {call}, scheduler,
      ceil_div(problem.width, matmul::kStageDepth),
      {problem.hidden.data, problem.rows, problem.width, matmul::kBlockRows},
      matmul::map_of_b(problem.kernel.data, problem.width, problem.classes, problem.is_transposed),
      {output.data, problem.rows, problem.classes, matmul::kWarpRows});
}

// Returns the instance of `launch_product` that stores what the problem asks for.
template <bool kMoment>
auto product_for(const LinearSoftmax& problem) {
  if (problem.gaps) return launch_product<Stored::kGaps, kMoment>;
  if (!problem.exponentials) return launch_product<Stored::kNothing, kMoment>;
  if (problem.softcap != 0) return launch_product<Stored::kCappedExponentials, kMoment>;
  return launch_product<Stored::kExponentials, kMoment>;
}

Refusal plan(const LinearSoftmax& problem, Planner& planner) {
  if (!planner.device.wgmma || planner.device.max_cluster < matmul::kClusterBlocks)
    return "it needs Hopper's tensor cores";
  if (problem.width % 8 != 0 || problem.classes % 8 != 0)
    return "the rows of a matrix are not multiples of 16 bytes";
  const int64_t row_tiles = ceil_div(problem.rows, kLinearTileRows);
  const int64_t class_tiles = ceil_div(problem.classes, kLinearTileClasses);
  if (row_tiles * class_tiles >= 1 << 30 || std::max(row_tiles, class_tiles) >= 1 << 22)
    return "there are too many tiles to count in 32 bits";

  const LinearSoftmaxScratch scratch(planner.scratch, problem.rows, problem.classes);
  const Statistics& wanted = problem.statistics;
  const SoftmaxCall call = {.problem = problem,
                            .tiles = {problem.tile_peaks, scratch.tiles.others,
                                      wanted.moment ? scratch.tiles.moment : nullptr,
                                      wanted.mean ? scratch.tiles.mean : nullptr,
                                      wanted.argmax ? scratch.tiles.argmax : nullptr},
                            .recompute = scratch.recompute,
                            .cap = {problem.softcap, problem.temperature},
                            .inverse_temperature = float(1 / problem.temperature),
                            .log2_scale = float(kLog2E<double> / problem.temperature)};
  matmul::TileScheduler scheduler = {
      .row_tiles = uint32_t(row_tiles),
      .column_tiles = 1,
      .band_row_tiles = uint32_t(tile_rows_together(problem, planner))};
  if (problem.exponentials) {
    SoftmaxCall estimate = call;
    estimate.tiles = {.peak = problem.offset, .others = call.tiles.others};
    launch_product<Stored::kNothing, false>(estimate, scheduler, planner);
  }

  const auto launch = wanted.moment ? product_for<true>(problem) : product_for<false>(problem);
  scheduler.column_tiles = class_tiles;
  launch(call, scheduler, planner);
  constexpr int kMergeThreads = kMergeWarps * kWarp;
  planner.launch(merge_tiles_kernel,
                 {row_tiles * kMergeBlocksInTile, kMergeThreads, kMergeThreads * sizeof(float)},
                 call, class_tiles);
  scheduler.row_tile_mask = call.recompute;
  if (problem.exponentials) launch(call, scheduler, planner);
  return kPlanned;
}

}  // namespace

const Family<LinearSoftmax> kTensorCores = {"tensor_cores", {}, {}, plan};

}  // namespace jax_norms::linear_softmax

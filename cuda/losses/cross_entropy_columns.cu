// Cross-entropy with the classes on a middle axis. Neighbouring threads take neighbouring
// positions, so accesses coalesce. With a few hundred classes or fewer, the gradient's read of the
// logits comes from the L2 cache.
#include "common/column_sums.h"
#include "common/staging.cuh"
#include "common/tuning.h"
#include "losses/cross_entropy_steps.cuh"

namespace jax_norms {
namespace {

constexpr int kThreads = 128;
constexpr int kShortBatch = 4, kLongBatch = 24;  // Classes loaded together.

// Like StridedLogits, with a chunk of positions for each class.
template <typename F, int kClasses>
struct ChunkedLogits {
  using Real = typename F::Real;
  static constexpr int kRows = F::kChunk, kBatch = kClasses;
  Array array;
  int64_t element, stride;

  __device__ __forceinline__ void load(uint32_t count, Real (&z)[kBatch * kRows]) {
    Real lowest[kRows];
#pragma unroll
    for (Real& value : lowest) value = -kInfinity<Real>;
    Bits filler[1] = {}, bits[kBatch];
    pack<F>(array, lowest, filler);
    for_each_class([&](int c, const char* from) {
      bits[c] = filler[0];
      if (c < count) load_chunk<F>(array, from, bits[c]);
    });
    unpack<F>(array, bits, z);
  }

  __device__ __forceinline__ void store(uint32_t count, const Real (&z)[kBatch * kRows]) {
    Bits bits[kBatch];
    pack<F>(array, z, bits);
    for_each_class([&](int c, char* to) {
      if (c < count) store_chunk<F>(array, to, bits[c]);
    });
  }

  __device__ __forceinline__ void for_each_class(auto access) {
    char* address = F::address_of(array, element);
#pragma unroll
    for (int c = 0; c < kBatch; ++c, address += stride * F::element_bytes(array))
      access(c, address);
    element += kBatch * stride;
  }
};

// The classes of one of the threads of a block that share a position.
struct SharedClasses {
  uint32_t first, count;
  bool leads;
  int position_bits;  // The block has 2^position_bits positions.

  template <typename Real>
  __device__ __forceinline__ void merge(Softmax<Real> (&own)[1]) const {
    Softmax<Real>* const parts = dynamic_shared<Softmax<Real>>();
    const int positions = 1 << position_bits;
    parts[threadIdx.x] = own[0];
    __syncthreads();
    if (threadIdx.x < positions) {
#pragma unroll 4
      for (int i = threadIdx.x + positions; i < blockDim.x; i += positions) own[0].merge(parts[i]);
      parts[threadIdx.x] = own[0];
    }
    __syncthreads();
    own[0] = parts[threadIdx.x & (positions - 1)];
  }
};

// Where the logits of a position start.
__device__ __forceinline__ int64_t first_logit(const CrossEntropy& problem, int64_t position) {
  return position + position / problem.inner * (problem.classes - 1) * problem.inner;
}

template <typename Logits, bool kPlain>
__global__ void __launch_bounds__(kThreads) cross_entropy_columns_kernel(
    const __grid_constant__ CrossEntropy problem,
    const __grid_constant__ LossOptions<typename Logits::Real, kPlain> options, bool forward) {
  const int64_t position = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Logits::kRows;
  if (position >= problem.positions()) return;
  const int64_t first = first_logit(problem, position);
  step_through_classes(problem, options, forward, {problem, position}, AllClasses(problem),
                       Logits{problem.logits, first, problem.inner},
                       Logits{problem.d_logits, first, problem.inner});
}

template <bool kPlain>
constexpr int kMaxSharingBlock = kPlain ? 1024 : 512;

// A thread has up to `own_classes`, which are whole batches.
template <typename F, bool kPlain>
__global__ void __launch_bounds__(kMaxSharingBlock<kPlain>) cross_entropy_shared_columns_kernel(
    const __grid_constant__ CrossEntropy problem,
    const __grid_constant__ LossOptions<typename F::Real, kPlain> options, bool forward,
    int position_bits, uint32_t own_classes) {
  using Logits = StridedLogits<F, kLongBatch>;
  const uint32_t member = threadIdx.x >> position_bits, first_class = member * own_classes;
  const int64_t wanted = (int64_t{blockIdx.x} - member << position_bits) + threadIdx.x;
  // Spare threads have no classes, but must meet the barriers.
  const bool exists = wanted < problem.positions();
  const int64_t position = exists ? wanted : 0;
  const uint32_t count = min(static_cast<uint32_t>(problem.classes) - first_class, own_classes);
  const SharedClasses share = {first_class, exists ? count : 0, exists && member == 0,
                               position_bits};
  const int64_t first = first_logit(problem, position) + first_class * problem.inner;
  step_through_classes(problem, options, forward, {problem, position}, share,
                       Logits{problem.logits, first, problem.inner},
                       Logits{problem.d_logits, first, problem.inner});
}

// Each block leaves the sum of its rows' losses in `sums`. A thread takes `trips` sets of rows.
template <typename Logits, bool kPlain>
__global__ void __launch_bounds__(kThreads) cross_entropy_total_kernel(
    const __grid_constant__ CrossEntropy problem,
    const __grid_constant__ LossOptions<typename Logits::Real, kPlain> options, Array factor,
    Array sums, int trips) {
  using Real = typename Logits::Real;
  constexpr int kRows = Logits::kRows;
  const Real common = factor ? *factor.as<Real>() : 1;
  int64_t position = (int64_t{blockIdx.x} * trips * kThreads + threadIdx.x) * kRows;
  Real own = 0;
#pragma unroll 1
  for (int trip = 0; trip < trips && position < problem.positions();
       ++trip, position += kThreads * kRows) {
    const RowTargets<Real, kRows> targets(problem, position);
    Softmax<Real> softmax[kRows];
    measure_classes(problem, options, targets, AllClasses(problem),
                    Logits{problem.logits, first_logit(problem, position), problem.inner}, softmax);
    own += fold<Sum, kRows>([&](int i) {
      const Real weight = problem.d_loss ? common * targets.d_loss.values[i] : common;
      return weight * keep_if(targets.selected[i], softmax[i].loss(options), 0);
    });
  }
  const Real total = Team<Real, false>({kThreads, 1, 1, false}, 0).template reduce<Sum>(own);
  if (threadIdx.x == 0) sums.as<Real>()[blockIdx.x] = total;
}

// Calls `function(logits, plain)` with the type that suits threads that have whole rows.
template <typename Function>
void with_logits(const CrossEntropy& problem, Function function) {
  using Mixed = Format<DType::kFloat32, true>;
  // If the threads are too few to keep the memory busy, each needs many loads under way.
  const bool few = problem.positions() < 1 << 19, ragged = problem.inner % Mixed::kChunk != 0;
  const bool deep =
      few ? problem.classes > 2 * kShortBatch : ragged && problem.classes > kLongBatch;
  const int usual = deep ? kLongBatch : few ? kShortBatch : kPair;
  const int batch = tuned("cross_entropy_columns", "batch", usual);
  with_loss_format(problem, [&]<typename F, bool kPlain>(F, std::bool_constant<kPlain> plain) {
    if (batch > kShortBatch) return function(StridedLogits<F, kLongBatch>(), plain);
    if constexpr (kPlain) {
      if (batch <= kPair && problem.classes <= kPair && problem.inner % F::kChunk == 0)
        return function(ChunkedLogits<F, kPair>(), plain);
    }
    if (!ragged && F::kChunk > 2) return function(ChunkedLogits<Mixed, kShortBatch>(), plain);
    function(StridedLogits<F, kShortBatch>(), plain);
  });
}

// How many threads should share a position: enough to fill the GPU. With the gradient, more may
// leave so few positions under way that the second read comes from the L2 cache.
int64_t choose_members(const CrossEntropy& problem, bool forward) {
  constexpr int64_t kEnoughThreads = 1 << 16, kCachedBytesPerMember = 128, kMostForCache = 32;
  const int64_t for_cache =
      problem.classes * bytes_of(problem.logits.dtype) / kCachedBytesPerMember;
  const bool caches = forward && problem.d_logits && for_cache <= kMostForCache;
  return std::clamp<int64_t>(std::max(kEnoughThreads / problem.positions(), caches ? for_cache : 1),
                             1, ceil_div(problem.classes, 2 * kLongBatch));
}

// Shares each position's classes among threads if that pays, and says whether it did.
bool run_shared(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  const int64_t batches = ceil_div(problem.classes, kLongBatch);
  const int64_t wanted = std::min<int64_t>(
      tuned("cross_entropy_columns", "members", choose_members(problem, forward)), batches);
  if (wanted == 1) return false;
  const bool few_blocks = problem.positions() / kWarp < current_device().multiprocessors * 3 / 4;
  const unsigned positions =
      std::min(tuned("cross_entropy_columns", "positions", few_blocks ? kWarp / 2 : kWarp), 64);
  const int position_bits = std::bit_width(positions) - 1;
  with_loss_format(problem, [&]<typename F, bool kPlain>(F, std::bool_constant<kPlain>) {
    using Real = typename F::Real;
    const int64_t own_batches =
        ceil_div(batches, std::min<int64_t>(wanted, kMaxSharingBlock<kPlain> >> position_bits));
    const int threads = ceil_div(batches, own_batches) << position_bits;
    launch(cross_entropy_shared_columns_kernel<F, kPlain>,
           ceil_div(problem.positions(), 1 << position_bits),
           {threads, threads * int{sizeof(Softmax<Real>)}}, stream, problem,
           LossOptions<Real, kPlain>(problem), forward, position_bits,
           static_cast<uint32_t>(own_batches * kLongBatch));
  });
  return true;
}

}  // namespace

void cross_entropy_columns(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  if (run_shared(problem, forward, stream)) return;
  with_logits(problem, [&]<typename Logits, bool kPlain>(Logits, std::bool_constant<kPlain>) {
    launch(cross_entropy_columns_kernel<Logits, kPlain>,
           ceil_div(problem.positions(), kThreads * Logits::kRows), {kThreads}, stream, problem,
           LossOptions<typename Logits::Real, kPlain>(problem), forward);
  });
}

void cross_entropy_total(const CrossEntropy& problem, Array factor, Array total, Scratch scratch,
                         cudaStream_t stream) {
  static_assert(kThreads >= kMinTotalTile);
  const Array partials =
      CrossEntropyTotalScratch(scratch, problem.positions(), total.dtype).partials;
  with_logits(problem, [&]<typename Logits, bool kPlain>(Logits, std::bool_constant<kPlain>) {
    const int64_t tiles = ceil_div(problem.positions(), kThreads * Logits::kRows);
    // Adding up the blocks' sums counts for more the shorter the rows are.
    const int fewest = problem.classes <= kShortBatch && tiles >= 1 << 11 ? 3 : 1;
    const int trips =
        tuned("cross_entropy_total", "trips", std::max<int64_t>(ceil_div(tiles, 1 << 13), fewest));
    const int64_t blocks = ceil_div(tiles, trips);
    launch(cross_entropy_total_kernel<Logits, kPlain>, blocks, {kThreads}, stream, problem,
           LossOptions<typename Logits::Real, kPlain>(problem), factor,
           blocks > 1 ? partials : total, trips);
    if (blocks > 1) sum_tiles(1, blocks, partials, total, stream);
  });
}

}  // namespace jax_norms

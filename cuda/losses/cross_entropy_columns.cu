// Cross-entropy with the classes on a middle axis. Neighbouring threads take neighbouring
// positions, so accesses coalesce. With a few hundred classes or fewer, the gradient's read of the
// logits comes from the L2 cache.
#include "common/device.h"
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

template <typename Logits, bool kPlain>
__global__ void __launch_bounds__(kThreads) cross_entropy_columns_kernel(
    const __grid_constant__ CrossEntropy problem,
    const __grid_constant__ LossOptions<typename Logits::Real, kPlain> options, bool forward) {
  const int64_t position = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Logits::kRows;
  if (position >= problem.rows * problem.inner) return;
  const int64_t first = position + position / problem.inner * (problem.classes - 1) * problem.inner;
  step_through_classes(problem, options, forward, {problem, position},
                       Logits{problem.logits, first, problem.inner},
                       Logits{problem.d_logits, first, problem.inner});
}

template <typename Logits, bool kPlain>
void run(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  launch(cross_entropy_columns_kernel<Logits, kPlain>,
         ceil_div(problem.rows * problem.inner, kThreads * Logits::kRows), {kThreads}, stream,
         problem, LossOptions<typename Logits::Real, kPlain>(problem), forward);
}

}  // namespace

void cross_entropy_columns(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  using Mixed = Format<DType::kFloat32, true>;
  // If the threads are too few to keep the memory busy, each needs many loads under way.
  const bool few = problem.rows * problem.inner < 1 << 19,
             ragged = problem.inner % Mixed::kChunk != 0;
  const bool deep =
      few ? problem.classes > 2 * kShortBatch : ragged && problem.classes > kLongBatch;
  const int batch = tuned("cross_entropy_columns", "batch", deep ? kLongBatch : kShortBatch);
  with_loss_format(problem, [&]<typename F, bool kPlain>(F, std::bool_constant<kPlain>) {
    if (batch > kShortBatch)
      return run<StridedLogits<F, kLongBatch>, kPlain>(problem, forward, stream);
    if (!ragged && F::kChunk > 2)
      return run<ChunkedLogits<Mixed, kShortBatch>, kPlain>(problem, forward, stream);
    run<StridedLogits<F, kShortBatch>, kPlain>(problem, forward, stream);
  });
}

}  // namespace jax_norms

// Cross-entropy with a few classes on the last axis, where a team for each row would mostly idle. A
// block moves its rows through shared memory in whole chunks, and there each thread takes one.
#include <numeric>

#include "common/staging.cuh"
#include "common/tuning.h"
#include "losses/cross_entropy_steps.cuh"

namespace jax_norms {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 4;
constexpr int kMaxRowBytes = 384;  // Any GPU has room for a block of these.

template <typename F, bool kPlain>
__global__ void __launch_bounds__(kThreads) cross_entropy_short_rows_kernel(
    const __grid_constant__ CrossEntropy problem,
    const __grid_constant__ LossOptions<typename F::Real, kPlain> options, bool forward) {
  const int64_t first_row = int64_t{blockIdx.x} * kThreads;
  const uint32_t rows = min(problem.rows - first_row, int64_t{kThreads});
  const uint32_t classes = problem.classes,
                 bytes = rows * classes * F::element_bytes(problem.logits);
  const RowTargets<typename F::Real, 1> targets(problem, first_row + min(threadIdx.x, rows - 1));
  char* const staged = dynamic_shared<char>();
  const auto for_each_chunk = [&](Array array, auto move) {
    char* const start = F::address_of(array, first_row * classes);
#pragma unroll 1
    for (uint32_t i = threadIdx.x * kChunkBytes; i < bytes; i += kThreads * kChunkBytes)
      move(start + i, staged + i, min(bytes - i, kChunkBytes));
  };
  for_each_chunk(problem.logits, [](const char* from, char* to, int count) {
    copy_async<kChunkBytes>(shared_address(to), from, count);
  });
  commit_copies();
  await_copies<0>();
  __syncthreads();

  const StridedLogits<F, kBatch> row = {
      {staged + threadIdx.x * classes * F::element_bytes(problem.logits), problem.logits.dtype},
      0,
      1};
  if (threadIdx.x < rows)
    step_through_classes(problem, options, forward, targets, AllClasses(problem), row, row);
  if (!problem.d_logits) return;
  __syncthreads();
  for_each_chunk(problem.d_logits, [](char* to, const char* from, int count) {
    if (count == kChunkBytes) {
      *reinterpret_cast<Bits*>(to) = *reinterpret_cast<const Bits*>(from);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) to[i] = from[i];
    }
  });
}

}  // namespace

bool cross_entropy_short_rows(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  const int64_t row_bytes = problem.classes * bytes_of(problem.logits.dtype);
  // Threads whose rows start in the same bank of shared memory take turns.
  constexpr int kBankBytes = 4;
  const int64_t turns = ceil_div(std::gcd<int64_t>(row_bytes, kWarp * kBankBytes), kBankBytes);
  // With few rows, what counts is how long one thread takes.
  const int most_classes = std::min<int64_t>(24 + problem.rows / 128, 224 / turns);
  if (row_bytes > kMaxRowBytes ||
      problem.classes > tuned("cross_entropy_short_rows", "classes", most_classes))
    return false;
  with_loss_format(problem, [&]<typename F, bool kPlain>(F, std::bool_constant<kPlain>) {
    launch(cross_entropy_short_rows_kernel<F, kPlain>, ceil_div(problem.rows, kThreads),
           {kThreads, static_cast<int>(kThreads * row_bytes)}, stream, problem,
           LossOptions<typename F::Real, kPlain>(problem), forward);
  });
  return true;
}

}  // namespace jax_norms

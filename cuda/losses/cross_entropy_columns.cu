// Cross-entropy with the classes on a middle axis. A thread takes a few neighbouring positions and
// steps through their classes, so accesses coalesce and threads need not exchange anything.
#include "common/chunk.cuh"
#include "common/device.h"
#include "losses/softmax.cuh"

namespace jax_norms {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // Classes loaded together.

template <typename F>
__global__ void __launch_bounds__(kThreads) cross_entropy_columns_kernel(
    const __grid_constant__ CrossEntropy problem,
    const __grid_constant__ LossOptions<typename F::Real, false> options, bool forward) {
  using Real = typename F::Real;
  constexpr int kOwn = F::kChunk;
  const int64_t position = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kOwn;
  if (position >= problem.rows * problem.inner) return;
  const int64_t first = position + position / problem.inner * (problem.classes - 1) * problem.inner;
  const uint32_t classes = problem.classes;
  uint32_t labels[kOwn];
  bool selected[kOwn], any_selected = false;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    labels[i] = problem.labels[position + i];
    selected[i] = !problem.selected || problem.selected[position + i];
    any_selected |= selected[i];
  }

  // Calls `visit(start, z)` with the capped logits z[class][position] of each batch of classes.
  const auto for_each_batch = [&](auto visit) {
#pragma unroll 1
    for (uint32_t start = 0; start < classes; start += kBatch) {
      Bits bits[kBatch] = {};
#pragma unroll
      for (int c = 0; c < kBatch; ++c) {
        if (any_selected && start + c < classes) {
          load_chunk<F>(problem.logits,
                        F::address_of(problem.logits, first + (start + c) * problem.inner),
                        bits[c]);
        }
      }
      Real z[kBatch * kOwn];
      unpack<F>(problem.logits, bits, z);
      if (options.caps()) options.cap(z);
      visit(start, z);
    }
  };

  Softmax<Real> softmax[kOwn];
  if (forward) {
    for_each_batch([&](uint32_t start, const auto& z) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        Softmax<Real>& own = softmax[i];
        const auto logit = [&](int c) {
          return start + c < classes ? z[c * kOwn + i] : -kInfinity<Real>;
        };
        own.raise_peak(fmax(own.peak, fold<Max, kBatch>(logit)));
        if (options.smooths()) {
          own.spread += fold<Sum, kBatch>([&](int c) {
            return start + c < classes ? (own.peak - logit(c)) * options.class_share : 0;
          });
          own.seen += min(classes - start, kBatch) * options.class_share;
        }
        own.others += fold<Sum, kBatch>([&](int c) {
          if (start + c == labels[i]) own.picked = logit(c);
          return start + c == labels[i] ? 0 : fast_exp(logit(c) - own.peak);
        });
      }
    });
  }
  SoftmaxGradient<Real> gradient[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (forward) {
      if (labels[i] >= classes) softmax[i].picked = kNaN<Real>;
      if (!selected[i]) softmax[i] = {.peak = 0};
      softmax[i].store(problem.statistics, position + i);
      if (problem.loss)
        problem.loss.as<Real>()[position + i] = selected[i] ? softmax[i].loss(options) : 0;
    } else {
      softmax[i] = Softmax<Real>::load(problem.statistics, position + i);
    }
    if (problem.d_logits)
      gradient[i] = softmax[i].gradient(options, problem.d_loss.as<Real>()[position + i]);
  }
  if (!problem.d_logits) return;

  // After a forward pass over a few hundred classes or fewer, this read comes from the L2 cache.
  for_each_batch([&](uint32_t start, auto& z) {
#pragma unroll
    for (int k = 0; k < kBatch * kOwn; ++k) {
      const int i = k % kOwn;
      Real d_z = start + k / kOwn == labels[i] ? gradient[i].at_label : gradient[i].at(z[k]);
      if (options.caps()) d_z *= options.cap_slope(z[k]);
      z[k] = selected[i] ? d_z : 0;
    }
    Bits bits[kBatch];
    pack<F>(problem.d_logits, z, bits);
#pragma unroll
    for (int c = 0; c < kBatch; ++c) {
      if (start + c < classes) {
        store_chunk<F>(problem.d_logits,
                       F::address_of(problem.d_logits, first + (start + c) * problem.inner),
                       bits[c]);
      }
    }
  });
}

template <typename F>
void run(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  launch(cross_entropy_columns_kernel<F>,
         ceil_div(problem.rows * problem.inner, kThreads * F::kChunk), {kThreads}, stream, problem,
         LossOptions<typename F::Real, false>(problem), forward);
}

}  // namespace

void cross_entropy_columns(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  if (problem.logits.dtype == DType::kFloat64)
    return run<Format<DType::kFloat64>>(problem, forward, stream);
  run<Format<DType::kFloat32, true>>(problem, forward, stream);
}

}  // namespace jax_norms

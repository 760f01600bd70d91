// Cross-entropy in one thread, which steps through all the classes of its rows, so that threads
// need not exchange anything.
#pragma once

#include "common/chunk_run.cuh"
#include "common/element.cuh"
#include "losses/softmax.cuh"

namespace jax_norms {

// A row's logits as single elements that lie `stride` apart. Moving a batch goes on to the next.
template <typename F, int kClasses>
struct StridedLogits {
  using Real = typename F::Real;
  static constexpr int kRows = 1, kBatch = kClasses;
  Array array;
  int64_t element, stride;

  // Of `count` classes or more. The others become -inf.
  __device__ __forceinline__ void load(uint32_t count, Real (&z)[kBatch]) {
    Loading<F> loading[kBatch];
#pragma unroll
    for (int c = 0; c < kBatch; ++c, element += stride) {
      if (c < count) loading[c].start(array, element);
    }
#pragma unroll
    for (int c = 0; c < kBatch; ++c) z[c] = c < count ? loading[c].value(array) : -kInfinity<Real>;
  }

  __device__ __forceinline__ void store(uint32_t count, const Real (&z)[kBatch]) {
#pragma unroll
    for (int c = 0; c < kBatch; ++c, element += stride) {
      if (c < count) store_element<F>(array, element, z[c]);
    }
  }
};

// What a thread is told about its neighbouring rows, apart from their logits.
template <typename Real, int kRows>
struct RowTargets {
  __device__ __forceinline__ RowTargets(const CrossEntropy& problem, int64_t first_row)
      : first_row(first_row), labels(RowEntries<uint32_t, kRows>::at(problem.labels, first_row)) {
    if (problem.d_logits) d_loss = d_loss.at(problem.d_loss.data, first_row);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      selected[i] = !problem.selected || problem.selected[first_row + i];
      any_selected |= selected[i];
    }
  }

  int64_t first_row;
  RowEntries<uint32_t, kRows> labels;  // Negative ones wrap, and so fail the test of large ones.
  RowEntries<Real, kRows> d_loss;
  bool selected[kRows], any_selected = false;
};

// Does all that `problem` asks for some rows. `logits` and `d_logits` move them in batches of
// classes, as z[class][row].
template <typename Logits, typename Real, bool kPlain>
__device__ __forceinline__ void step_through_classes(const CrossEntropy& problem,
                                                     const LossOptions<Real, kPlain>& options,
                                                     bool forward,
                                                     const RowTargets<Real, Logits::kRows>& targets,
                                                     Logits logits, Logits d_logits) {
  constexpr int kRows = Logits::kRows, kBatch = Logits::kBatch;
  const uint32_t classes = problem.classes;
  const auto& labels = targets.labels.values;

  // Calls `visit(start, z)` with each batch of capped logits. Those past the last class are -inf.
  const auto for_each_batch = [&](auto visit) {
    Logits rest = logits;
#pragma unroll 1
    for (uint32_t start = 0; start < classes; start += kBatch) {
      const uint32_t count = targets.any_selected ? classes - start : 0;
      Real z[kBatch * kRows];
      // A second copy without predicates pays where each element has an access of its own.
      kRows == 1 && count >= kBatch ? rest.load(kBatch, z) : rest.load(count, z);
      if (options.caps()) {
        options.cap(z);
#pragma unroll
        for (int k = 0; k < kBatch * kRows; ++k) z[k] = k / kRows < count ? z[k] : -kInfinity<Real>;
      }
      visit(start, z);
    }
  };

  Softmax<Real> softmax[kRows];
  if (forward) {
    for_each_batch([&](uint32_t start, const auto& z) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Softmax<Real>& own = softmax[i];
        const auto logit = [&](int c) { return z[c * kRows + i]; };
        own.raise_peak(fmax(own.peak, fold<Max, kBatch>(logit)));
        if (options.smooths()) {
          own.spread += fold<Sum, kBatch>([&](int c) {
            return start + c < classes ? (own.peak - logit(c)) * options.class_share : 0;
          });
          own.seen += min(classes - start, kBatch) * options.class_share;
        }
        const uint32_t label = labels[i] - start;
        own.others += fold<Sum, kBatch>([&](int c) {
          own.picked = keep_if(c != label, own.picked, logit(c));
          return keep_if(c != label, fast_exp(logit(c) - own.peak), 0);
        });
      }
    });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (labels[i] >= classes) softmax[i].picked = kNaN<Real>;
    }
    store_rows(problem, options, targets.first_row, softmax, targets.selected);
  }
  if (!problem.d_logits) return;

  SoftmaxGradient<Real> gradient[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (!forward) softmax[i] = Softmax<Real>::load(problem.statistics, targets.first_row + i);
    gradient[i] = softmax[i].gradient(options, targets.d_loss.values[i]);
  }
  for_each_batch([&](uint32_t start, auto& z) {
#pragma unroll
    for (int k = 0; k < kBatch * kRows; ++k) {
      const int i = k % kRows;
      Real d_z =
          keep_if(k / kRows != labels[i] - start, gradient[i].at(z[k]), gradient[i].at_label);
      if (options.caps()) d_z *= options.cap_slope(z[k]);
      z[k] = targets.selected[i] ? d_z : 0;
    }
    const uint32_t count = classes - start;
    kRows == 1 && count >= kBatch ? d_logits.store(kBatch, z) : d_logits.store(count, z);
  });
}

// Calls `function(format, plain)`. Only the usual case has an instance for each dtype.
template <typename Function>
void with_loss_format(const CrossEntropy& problem, Function function) {
  with_format(problem.logits.dtype, [&]<typename F>(F format) {
    if constexpr (F::kChunk == 2) {
      function(format, std::false_type());
    } else if (problem.plain()) {
      function(format, std::true_type());
    } else {
      function(Format<DType::kFloat32, true>(), std::false_type());
    }
  });
}

}  // namespace jax_norms

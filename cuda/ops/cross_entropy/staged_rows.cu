// Cross-entropy with the classes on the last axis.
#include "layouts/staged_rows.cuh"
#include "ops/cross_entropy/softmax.cuh"
#include "plan/tuning.h"

namespace jax_norms::cross_entropy {
namespace {

// One thread's work on one row.
template <typename F, bool kPlain>
class RowLoss {
 public:
  using Real = typename F::Real;
  using Options = LossOptions<Real, kPlain>;
  using Staged = StagedRow<F>;
  using Batch = typename Staged::Batch;
  static constexpr int kCount = Staged::kCount;

  __device__ RowLoss(const CrossEntropy& problem, const Options& options, const StagedRows& layout)
      : staged(layout),
        selected(staged.exists && (!problem.selected || problem.selected[staged.row])),
        problem_(problem),
        options_(options) {
    if (!selected) return;
    staged.start(fetcher());
    label_ = problem.labels[staged.row];
    if (problem.d_logits) d_loss_ = problem.d_loss.as<Real>()[staged.row];
  }

  // The first pass.
  __device__ __forceinline__ Softmax<Real> measure(StagedReducer<Real>& reducer) const {
    Softmax<Real> softmax;
    if (selected) {
      staged.for_each_batch(fetcher(), [&](const Batch& batch) { accumulate(batch, softmax); });
    }
    softmax.raise_peak(reducer.template reduce<Max>(softmax.peak));
    // One thread has the label's logit and the rest have 0, so a sum spreads it.
    Real sums[kPlain ? 2 : 3] = {softmax.others, softmax.picked};
    if constexpr (!kPlain) sums[2] = softmax.spread;
    reducer.template reduce<Sum>(sums);
    softmax.others = sums[0];
    softmax.picked = has_label() ? sums[1] : kNaN<Real>;
    if constexpr (!kPlain) softmax.spread = sums[2];
    return softmax;
  }

  // False for a row that is not selected, too.
  __device__ bool has_gradient() const { return d_loss_ != 0; }

  __device__ __forceinline__ void restart() const { staged.restart(fetcher()); }

  __device__ __forceinline__ void store_gradient(const Softmax<Real>& softmax) const {
    const SoftmaxGradient<Real> gradient = softmax.gradient(options_, d_loss_);
    staged.for_each_batch(fetcher(), [&](const Batch& batch) {
      Real values[kCount];
      staged.read(batch, 0, problem_.logits, 0, values);
      Real at_label = gradient.at_label;
      if (!options_.caps()) {
#pragma unroll
        for (Real& z : values) z = gradient.at(z);
      } else {
        options_.cap(values);
#pragma unroll
        for (Real& z : values) z = gradient.at(z) * options_.cap_slope(z);
        at_label *= options_.cap_slope(softmax.picked);
      }
      if (has_label()) {
        staged.at_column(batch, label_, values, [&](Real& value) { value = at_label; });
      }
      batch.run.store(problem_.d_logits, values);
    });
  }

  const Staged staged;
  const bool selected;

 private:
  __device__ auto fetcher() const {
    return [this](const Batch& batch) { staged.fetch(batch, 0, problem_.logits); };
  }

  __device__ bool has_label() const { return label_ < static_cast<uint32_t>(problem_.classes); }

  __device__ __forceinline__ void accumulate(const Batch& batch, Softmax<Real>& softmax) const {
    Real z[kCount];
    staged.read(batch, 0, problem_.logits, -kInfinity<Real>, z);
    if (options_.caps()) {
      options_.cap(z);
      batch.run.fill_outside(z, -kInfinity<Real>);
    }
    softmax.raise_peak(fmax(softmax.peak, fold<Max, kCount>([&](int i) { return z[i]; })));
    if (options_.smooths()) {
      softmax.spread += fold<Sum, kCount>([&](int i) {
        return batch.run.has(i) ? (softmax.peak - z[i]) * options_.class_share : 0;
      });
      softmax.seen += __popc(batch.run.mask) * options_.class_share;
    }
    if (has_label()) {
      staged.at_column(batch, label_, z, [&](Real& value) {
        softmax.picked = value;
        value = -kInfinity<Real>;
      });
    }
    softmax.others += fold<Sum, kCount>([&](int i) { return fast_exp(z[i] - softmax.peak); });
  }

  const CrossEntropy& problem_;
  const Options& options_;
  uint32_t label_ = 0;  // Negative labels wrap, and so fail the same test as large ones.
  Real d_loss_ = 0;
};

template <typename F, bool kPlain>
constexpr int kMinBlocks = kPlain && F::kChunk > 2 ? 2 : 1;

template <typename F, bool kPlain, bool kGradient>
__global__ void __launch_bounds__(kMaxStagedBlock, kMinBlocks<F, kPlain>)
    cross_entropy_forward_kernel(
        const __grid_constant__ CrossEntropy problem,
        const __grid_constant__ LossOptions<typename F::Real, kPlain> options,
        const __grid_constant__ StagedRows layout) {
  using Real = typename F::Real;
  const RowLoss<F, kPlain> row(problem, options, layout);
  Softmax<Real> softmax;
  // Rows that share a warp must reduce together, even if some are not selected.
  if (row.selected || layout.per_row.threads < kWarp) {
    StagedReducer<Real> reducer(layout.per_row, row.staged.place.block);
    softmax = row.measure(reducer);
  }
  if (kGradient && row.has_gradient()) {
    row.restart();
    row.store_gradient(softmax);
  } else if (kGradient) {
    row.staged.store_zeros(problem.d_logits);
  }
  if (row.staged.exists && row.staged.place.leads())
    store_rows(problem, options, row.staged.row, {softmax}, {row.selected});
}

template <typename F, bool kPlain>
__global__ void __launch_bounds__(kMaxStagedBlock, kMinBlocks<F, kPlain>)
    cross_entropy_backward_kernel(
        const __grid_constant__ CrossEntropy problem,
        const __grid_constant__ LossOptions<typename F::Real, kPlain> options,
        const __grid_constant__ StagedRows layout) {
  const RowLoss<F, kPlain> row(problem, options, layout);
  if (row.selected) {
    row.store_gradient(Softmax<typename F::Real>::load(problem.statistics, row.staged.row));
  } else {
    row.staged.store_zeros(problem.d_logits);
  }
}

Refusal plan(const CrossEntropy& problem, Planner& planner) {
  if (problem.inner > 1) return "the classes are not on the last axis";
  const StagedRows layout = tuning::staged_rows(problem, planner);
  const auto launch = [&]<typename F, bool kPlain>(F, std::bool_constant<kPlain>) {
    planner.launch(!problem.forward   ? cross_entropy_backward_kernel<F, kPlain>
                   : problem.d_logits ? cross_entropy_forward_kernel<F, kPlain, true>
                                      : cross_entropy_forward_kernel<F, kPlain, false>,
                   layout.launch_shape(), problem, LossOptions<typename F::Real, kPlain>(problem),
                   layout);
  };
  // Unlike with_loss_format, this keeps whole chunks for 16-bit data with any options.
  with_format(problem.logits.dtype, [&]<typename F>(F format) {
    problem.plain() ? launch(format, std::bool_constant<(F::kChunk > 2)>())
                    : launch(format, std::false_type());
  });
  return kPlanned;
}

}  // namespace

const Family<CrossEntropy> kStagedRows = {.name = "staged_rows", .plan = plan};

}  // namespace jax_norms::cross_entropy

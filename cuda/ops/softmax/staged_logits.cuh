// One thread's part in the softmax of a staged row, which has its classes on the last axis.
#pragma once

#include "layouts/staged_rows.cuh"
#include "ops/softmax/logits.h"
#include "ops/softmax/softmax.cuh"

namespace jax_norms {

// Negative labels wrap, and so fail the same test as large ones.
constexpr uint32_t kNoLabel = ~0u;

// Without kPadding, the rows must have none.
template <typename F, bool kPadding = true>
class StagedLogits : public StagedRow<F> {
 public:
  using Staged = StagedRow<F>;
  using Real = typename F::Real;
  using Batch = typename Staged::Batch;
  using Values = typename Staged::Values;
  static constexpr int kCount = Staged::kCount;

  __device__ StagedLogits(const LogitRows& problem, const StagedRows& layout)
      : Staged(layout),
        selected(this->exists && (!problem.selected || problem.selected[this->row])),
        classes(problem.classes) {
    if (kPadding && selected && problem.class_count)
      classes = min(classes, static_cast<uint32_t>(max(problem.class_count[this->row], 0)));
  }

  // Rows that share a warp must reduce together, even if some are not selected.
  __device__ bool reduces(const StagedRows& layout) const {
    return selected || layout.per_row.threads < kWarp;
  }

  // Like that of the batch's run, without the padding.
  __device__ __forceinline__ uint32_t class_mask(const Batch& batch) const {
    return kPadding && this->reaches(batch, classes) ? this->before(batch, classes).mask
                                                     : batch.run.mask;
  }

  // Gives z, and -inf for what is not a class.
  __device__ __forceinline__ void read_z(const Batch& batch, int which, Array logits,
                                         const LogitTransform<Real>& transform, Values& z) const {
    this->read(batch, which, logits, 0, z);
    transform.apply(z);
    const typename Staged::Run run = {.mask = class_mask(batch)};
    if (run.mask != run.kWhole) run.fill_outside(z, -kInfinity<Real>);
  }

  __device__ __forceinline__ static Real highest(const Values& z) {
    return fold<Max, kCount>([&](int i) { return z[i]; });
  }

  // Adds a batch to sums whose peak is at least its own. The label's value becomes -inf.
  template <bool kMoment = false, typename Sums>
  __device__ __forceinline__ void add_terms(const Batch& batch, Values& z, uint32_t label,
                                            Sums& softmax, Real bits = kLog2E<Real>) const {
    if (label < classes) {
      this->at_column(batch, label, z, [&](Real& value) {
        softmax.picked = value;
        value = -kInfinity<Real>;
      });
    }
    Real moments[2] = {};
    softmax.others += fold<Sum, kCount>([&](int i) {
      const Real term = fast_exp2((z[i] - softmax.peak) * bits);
      if (kMoment)
        moments[i % 2] = fma(term, fmax(z[i] - softmax.peak, -kMaxGap<Real>), moments[i % 2]);
      return term;
    });
    if constexpr (kMoment) softmax.moment -= moments[0] + moments[1];
  }

  // `d_logits` is 0 in the padding.
  __device__ __forceinline__ void store_gradient(const Batch& batch, Array d_logits,
                                                 Values& values) const {
    if (kPadding && this->reaches(batch, classes))
      this->before(batch, classes).fill_outside(values, 0);
    batch.run.store(d_logits, values);
  }

  const bool selected;
  uint32_t classes;  // Without the padding.
};

}  // namespace jax_norms

// The arithmetic of cross-entropy for one row, apart from how its logits are laid out.
#pragma once

#include "device/element.cuh"
#include "device/reduce.cuh"
#include "ops/cross_entropy/problem.h"

namespace jax_norms::cross_entropy {

// The options, in the precision of the arithmetic. kPlain promises no smoothing and no softcap,
// which are the two that cost registers and work for each logit.
template <typename Real, bool kPlain>
struct LossOptions {
  Real smoothing, z_loss, softcap, inverse_softcap;
  Real class_share;  // 1 / all_classes

  explicit LossOptions(const CrossEntropy& problem)
      : smoothing(problem.label_smoothing),
        z_loss(problem.z_loss),
        softcap(problem.softcap),
        inverse_softcap(problem.softcap > 0 ? 1 / problem.softcap : 0),
        class_share(1.0 / problem.all_classes) {}

  __device__ bool smooths() const { return !kPlain && smoothing != 0; }
  __device__ bool caps() const { return !kPlain && softcap != 0; }

  template <int kCount>
  __device__ __forceinline__ void cap(Real (&logits)[kCount]) const {
#pragma unroll
    for (Real& logit : logits) logit = softcap * tanh(logit * inverse_softcap);
  }

  // The derivative of `cap`, from its result.
  __device__ Real cap_slope(Real z) const {
    return (softcap - z) * inverse_softcap * ((softcap + z) * inverse_softcap);
  }
};

// d_z = factor * exp(z - peak) - uniform, except at the label.
template <typename Real>
struct SoftmaxGradient {
  Real peak, factor, uniform, at_label;

  __device__ Real at(Real z) const { return fma(factor, fast_exp(z - peak), -uniform); }
};

// One row of SoftmaxStatistics, or its running value over the logits seen so far.
template <typename Real>
struct Softmax {
  Real peak = kLowest<Real>;  // Finite, so that leading -inf logits do not give inf - inf.
  Real others = 0, picked = 0, spread = 0;
  Real seen = 0;  // The share of all classes that `spread` covers.

  __device__ static Softmax load(const SoftmaxStatistics& from, int64_t row) {
    return {from.peak.as<Real>()[row], from.others.as<Real>()[row], from.picked.as<Real>()[row]};
  }

  // Restates the sums against a peak that is at least the present one.
  __device__ __forceinline__ void raise_peak(Real higher) {
    others *= fast_exp(peak - higher);
    if (seen > 0) spread = fma(seen, higher - peak, spread);
    peak = higher;
  }

  // Takes in that of other classes of the row. Only the one that has the label has a `picked`.
  __device__ __forceinline__ void merge(Softmax other) {
    raise_peak(fmax(peak, other.peak));
    other.raise_peak(peak);
    others += other.others;
    picked += other.picked;
    spread += other.spread;
    seen += other.seen;
  }

  __device__ Real log_sum() const {
    // Unless the label has the peak, `others` includes the peak's 1.
    return fast_log1p(picked == peak ? others : (others - 1) + fast_exp(picked - peak));
  }

  template <typename Options>
  __device__ Real loss(const Options& options) const {
    const Real log_total = log_sum();
    Real result = log_total;
    const Real smoothing = options.smooths() ? options.smoothing : 0;
    if (smoothing != 1) result += (1 - smoothing) * (peak - picked);
    if (options.smooths()) result += smoothing * spread;
    if (options.z_loss != 0) result += options.z_loss * (peak + log_total) * (peak + log_total);
    return result;
  }

  template <typename Options>
  __device__ SoftmaxGradient<Real> gradient(const Options& options, Real d_loss) const {
    const Real label_term = fast_exp(picked - peak);
    const Real inverse_total = fast_reciprocal(others + label_term);
    const Real z_slope = options.z_loss != 0 ? 2 * options.z_loss * (peak + log_sum()) : 0;
    const Real uniform = options.smoothing * options.class_share;
    // Written with `others`, since the label's probability less its target would cancel.
    const Real at_label =
        (label_term * (z_slope + options.smoothing) - (1 - options.smoothing) * others) *
            inverse_total -
        uniform;
    return {peak, d_loss * (1 + z_slope) * inverse_total, d_loss * uniform, d_loss * at_label};
  }
};

// Stores the statistics and the losses of neighbouring rows.
template <typename Real, bool kPlain, int kRows>
__device__ __forceinline__ void store_rows(const CrossEntropy& problem,
                                           const LossOptions<Real, kPlain>& options,
                                           int64_t first_row, const Softmax<Real> (&rows)[kRows],
                                           const bool (&selected)[kRows]) {
  const auto store = [&](Array to, auto value_of) {
    if (!to) return;
    RowEntries<Real, kRows> entries;
#pragma unroll
    for (int i = 0; i < kRows; ++i) entries.values[i] = selected[i] ? value_of(rows[i]) : 0;
    entries.at(to.data, first_row) = entries;
  };
  store(problem.statistics.peak, [](const auto& row) { return row.peak; });
  store(problem.statistics.others, [](const auto& row) { return row.others; });
  store(problem.statistics.picked, [](const auto& row) { return row.picked; });
  store(problem.statistics.spread, [](const auto& row) { return row.spread; });
  store(problem.loss, [&](const auto& row) { return row.loss(options); });
}

}  // namespace jax_norms::cross_entropy

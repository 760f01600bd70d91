// The arithmetic of a row's softmax, apart from how its logits are laid out.
#pragma once

#include "device/math.cuh"

namespace jax_norms {

// Makes z of a logit.
template <typename Real>
struct LogitTransform {
  Real bound;  // softcap / temperature, or 0 without a softcap.
  Real inverse_bound, inverse_softcap, inverse_temperature;

  LogitTransform(double softcap, double temperature)
      : bound(softcap / temperature),
        inverse_bound(softcap > 0 ? temperature / softcap : 0),
        inverse_softcap(softcap > 0 ? 1 / softcap : 0),
        inverse_temperature(1 / temperature) {}

  __device__ bool caps() const { return bound != 0; }
  __device__ bool changes() const { return caps() || inverse_temperature != 1; }

  template <int kCount>
  __device__ __forceinline__ void apply(Real (&logits)[kCount]) const {
    if (caps()) {
#pragma unroll
      for (Real& logit : logits) logit = rounded_product(bound, tanh(logit * inverse_softcap));
    } else if (inverse_temperature != 1) {
#pragma unroll
      for (Real& logit : logits) logit = rounded_product(logit, inverse_temperature);
    }
  }

  // The derivatives of the cap alone and of the whole, from their result.
  __device__ Real cap_slope(Real z) const {
    return (bound - z) * inverse_bound * ((bound + z) * inverse_bound);
  }
  __device__ Real slope(Real z) const { return (caps() ? cap_slope(z) : 1) * inverse_temperature; }
};

// Sums over the classes of a row, or over those seen so far. The sums leave out the label's term,
// whose 1 would swamp the others. One that a kernel never reads costs it nothing.
template <typename Real>
struct Softmax {
  Real peak = kLowest<Real>;  // Finite, so that leading -inf logits do not give inf - inf.
  Real others = 0;            // sum(exp(z - peak))
  Real picked = 0;            // z[label]
  Real spread = 0;  // sum(peak - z) / all classes, for label smoothing. It has the label's.
  Real seen = 0;    // The share of all classes that `spread` covers.

  // Restates the sums against a peak that is at least the present one. With other `bits` than
  // these for a unit of z, the sums are those at a temperature.
  __device__ __forceinline__ void raise_peak(Real higher, Real bits = kLog2E<Real>) {
    others *= fast_exp2((peak - higher) * bits);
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
};

// Beyond this below the peak, a term is 0 in any dtype. Gaps stop here, or 0 * inf would be NaN.
template <typename Real>
constexpr Real kMaxGap = 1e4;

// With what the entropy needs.
template <typename Real>
struct MomentSoftmax : Softmax<Real> {
  Real moment = 0;  // sum(exp(z - peak) * (peak - z))

  __device__ __forceinline__ void raise_peak(Real higher) {
    const Real rise = higher - this->peak;
    Softmax<Real>::raise_peak(higher);
    moment = fma(this->others, fmin(rise, kMaxGap<Real>), moment * fast_exp(-rise));
  }
};

}  // namespace jax_norms

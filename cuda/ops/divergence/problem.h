// Compares each row's softmax p with a teacher's q, or with given probabilities q.
#pragma once

#include "ops/softmax/logits.h"

namespace jax_norms {

// The first pass finds these sums, as in Softmax. Peaks have not met the temperature. For
// probabilities, the teacher's is 0.
struct Normalizers {
  Array peak, total, teacher_peak, teacher_total;
  Array label_others, label_picked;  // At temperature 1. Only with labels.
};

// The second finds KL(p || m) and KL(q || m). The mixture m is p at `beta` 0, q at 1, and otherwise
// beta * q + (1 - beta) * p. For probabilities, the teacher's is -sum(q * log(p)).
struct Divergences {
  Array student, teacher;
};

// A launch makes the passes that its results need, but for those whose results it is given. So
// devices that share rows can merge their sums between passes.
struct Divergence : LogitRows {
  Array teacher;  // Logits or probabilities.
  bool probabilities;
  double teacher_softcap, beta;
  const int32_t* labels;  // Null without a cross-entropy term.
  double label_weight;
  Normalizers normalizers;
  Divergences divergences;
  bool normalizers_given, divergences_given;
  Array d_loss, d_logits;  // A row whose `d_loss` is 0 has a gradient of 0, even if it holds NaN.

  // Only the student's divergence has a part in the gradient, and it is 0 at `beta` 0.
  __host__ __device__ bool gradient_waits() const { return beta != 0; }

  __host__ __device__ bool compares() const {
    return !divergences_given &&
           (divergences.student || divergences.teacher || (d_logits && gradient_waits()));
  }

  int passes() const {
    const bool joined = compares() && !gradient_waits();
    return !normalizers_given + compares() + (d_logits && !joined);
  }
};

namespace divergence {
extern const Family<Divergence> kStagedRows;
}

}  // namespace jax_norms

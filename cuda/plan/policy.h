// Chooses the family that runs each call, and says when XLA should run in its place.
#pragma once

#include "ops/channel_norm/problem.h"
#include "ops/cross_entropy/problem.h"
#include "ops/divergence/problem.h"
#include "ops/linear_softmax/problem.h"
#include "ops/pointwise/problem.h"
#include "ops/row_norm/problem.h"
#include "ops/sparsemax/problem.h"
#include "ops/token_statistics/problem.h"

namespace jax_norms {

Plan select(const RowNormForward& norm, Planner& planner);
Plan select(const RowNormBackward& norm, Planner& planner);
Plan select(const ChannelNormForward& norm, Planner& planner);
Plan select(const ChannelNormBackward& norm, Planner& planner);
Plan select(const CrossEntropy& loss, Planner& planner);
Plan select(const CrossEntropyTotal& loss, Planner& planner);
Plan select(const TokenStatistics& problem, Planner& planner);
Plan select(const TokenGradient& problem, Planner& planner);
Plan select(const Divergence& problem, Planner& planner);
Plan select(const LinearSoftmax& problem, Planner& planner);
Plan select(const Pointwise& loss, Planner& planner);
Plan select(const Sparsemax& problem, Planner& planner);

// For batch norm with statistics that are given, or that a pass before has measured.
bool elementwise_pays(const ChannelNormForward& norm, const Planner& planner);

}  // namespace jax_norms

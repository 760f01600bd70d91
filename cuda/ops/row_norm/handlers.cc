// The handlers of layer and RMS norm over the last axis.
#include "ffi/target.h"
#include "ops/norm/operands.h"
#include "plan/policy.h"

namespace jax_norms {
namespace {

RowsShape rows_shape(const Dims& dims) { return {dims.at(0), dims.at(1), reducible(dims.at(2))}; }

Plan forward(Call& call) {
  const Buffer x = call.operand("x");
  const auto [segments, rows, width] = x.dims<3>();
  const Dims dims = {segments, rows, width};
  const DType compute = compute_dtype(x.dtype());
  RowNormForward norm = {
      .shape = rows_shape(dims),
      .centered = call.option<bool>("centered"),
      .epsilon = take_epsilon(call),
      .x = x.computed_in(dims, compute),
      .residual = call.operand("residual").computed_in(dims, compute),
      .y = call.result("y").computed_in(dims, compute),
  };
  norm.affine = take_affine(call, segments, width, compute);
  const DType promoted = norm.residual.dtype == norm.x.dtype ? norm.x.dtype : compute;
  norm.total = call.result("total").exactly(dims, promoted);
  require(norm.residual || !norm.total, "total needs a residual");
  norm.statistics = take_statistics_results(call, {segments, rows}, compute);
  return select(norm, call.finish("x epsilon scale scale_offset y rstd"));
}

Plan backward(Call& call) {
  const Buffer x = call.operand("x");
  const auto [segments, rows, width] = x.dims<3>();
  const Dims dims = {segments, rows, width};
  const DType compute = compute_dtype(x.dtype());
  const bool centered = call.option<bool>("centered");
  const RowNormBackward norm = {
      .shape = rows_shape(dims),
      .centered = centered,
      .affine = take_affine(call, segments, width, compute),
      .statistics = take_statistics_operands(call, {segments, rows}, compute, centered),
      .x = x.computed_in(dims, compute),
      .d_y = call.operand("d_y").required().computed_in(dims, compute),
      .d_total = call.operand("d_total").computed_in(dims, compute),
      .d_x = call.result("d_x").computed_in(dims, compute),
      .d_residual = call.result("d_residual").computed_in(dims, compute),
      .d_scale = call.result("d_scale").exactly({segments, width}, compute),
      .d_bias = call.result("d_bias").exactly({segments, width}, compute),
  };
  return select(norm, call.finish("x centered scale scale_offset bias rstd pivot offset d_y "
                                  "d_total d_x d_residual d_scale d_bias"));
}

const Register<forward> kForward("jax_norms_row_norm_forward_v1",
                                 size_scratch<RowNormForwardScratch, rows_shape>);
const Register<backward> kBackward("jax_norms_row_norm_backward_v1",
                                   size_scratch<RowNormBackwardScratch, rows_shape>);

}  // namespace
}  // namespace jax_norms

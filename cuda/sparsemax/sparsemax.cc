// The handlers of sparsemax, on [groups, rows, width].
#include "sparsemax/sparsemax.h"

#include "common/target.h"

namespace jax_norms {
namespace {

template <bool kBackward>
void run(Call& call) {
  const Buffer input = call.operand(kBackward ? "y" : "x");
  const auto [groups, rows, width] = input.dims<3>();
  const Dims dims = {groups, rows, width};
  const auto alike = [&](const Buffer& buffer) {
    return buffer.required().exactly(dims, input.dtype());
  };
  const Sparsemax problem = {.rows = groups * rows,
                             .width = reducible(width),
                             .input = alike(input),
                             .d_y = kBackward ? alike(call.operand("d_y")) : Array(),
                             .output = alike(call.result(kBackward ? "d_x" : "y"))};
  call.finish();
  sparsemax(problem, call.stream);
}

const Register<run<false>> kForward("jax_norms_sparsemax_forward_v1");
const Register<run<true>> kBackward("jax_norms_sparsemax_backward_v1");

}  // namespace
}  // namespace jax_norms

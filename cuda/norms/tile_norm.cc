// The handlers of group norm, and of layer and RMS norm over a middle axis.
#include "norms/tile_norm.h"

#include "common/target.h"
#include "norms/norm_call.h"

namespace jax_norms {
namespace {

// Group norm takes [groups, samples, before, channels, after]. A norm over a middle axis takes
// [groups, rows, width, inner].
SetsShape sets_shape(const Dims& dims) {
  const bool middle = dims.size() == 4;
  return {dims.at(0), dims.at(1), dims.at(2), dims.at(3), middle ? 1 : dims.at(4), 1, middle};
}

// Exported programs may hold the first version of group norm, with statistics for each channel.
enum class Saved { kForEachSet, kForEachChannel };

// Reads the operands and options that both directions have.
template <size_t kRank>
struct Reader {
  Reader(Call& call, TileNorm& norm, Saved saved) {
    const Buffer x = call.operand("x");
    const auto sizes = x.dims<kRank>();
    dims.assign(sizes.begin(), sizes.end());
    compute = compute_dtype(x.dtype());
    SetsShape& shape = norm.shape = sets_shape(dims);
    if (shape.parameters_on_before) {
      norm.centered = call.option<bool>("centered");
    } else {
      norm.beside_collectives = call.flag("beside_collectives");
      shape.set_channels = call.option<int64_t>("set_channels");
      require(shape.set_channels > 0 && shape.channels % shape.set_channels == 0,
              "set_channels must divide the channels");
      require(call.option<double>("scale_offset") == 0, "scale_offset must be 0");
    }
    reducible(shape.set_size());
    require(shape.set_channels == 1 || shape.channels < int64_t{1} << 31, "too many channels");
    norm.by_set_channels = Divisor(shape.set_channels);
    if (saved == Saved::kForEachChannel) norm.statistic_copies = shape.set_channels;
    statistics = {shape.groups, shape.samples, norm.statistic_of(shape.channels)};
    parameters = {shape.groups, shape.parameters_on_before ? shape.before : shape.channels};
    norm.x = x.computed_in(dims, compute);
    norm.affine = take_affine(call, shape.groups, parameters[1], compute);
  }

  Dims dims, statistics, parameters;
  DType compute;
};

template <size_t kRank, Saved kSaved = Saved::kForEachSet>
void forward(Call& call) {
  TileNormForward norm = {};
  const Reader<kRank> reader(call, norm, kSaved);
  norm.epsilon = take_epsilon(call);
  norm.y = call.result("y").computed_in(reader.dims, reader.compute);
  norm.statistics = take_statistics_results(call, reader.statistics, reader.compute);
  const Scratch scratch = call.result("scratch").scratch();
  call.finish();
  tile_norm_forward(norm, scratch, call.stream);
}

template <size_t kRank, Saved kSaved = Saved::kForEachSet>
void backward(Call& call) {
  TileNormBackward norm = {};
  const Reader<kRank> reader(call, norm, kSaved);
  const Statistics saved =
      take_statistics_operands(call, reader.statistics, reader.compute, norm.centered);
  const int64_t per_sample = reader.statistics.back();
  norm.given = {.rstd = {saved.rstd, per_sample},
                .pivot = {saved.pivot, per_sample},
                .offset = {saved.offset, per_sample}};
  norm.d_y = call.operand("d_y").required().computed_in(reader.dims, reader.compute);
  norm.d_x = call.result("d_x").computed_in(reader.dims, reader.compute);
  norm.d_scale = call.result("d_scale").exactly(reader.parameters, reader.compute);
  norm.d_bias = call.result("d_bias").exactly(reader.parameters, reader.compute);
  const Scratch scratch = call.result("scratch").scratch();
  call.finish();
  tile_norm_backward(norm, scratch, call.stream);
}

constexpr ScratchSizer kForwardSize = size_scratch<TileNormForwardScratch, sets_shape>;
constexpr ScratchSizer kBackwardSize = size_scratch<TileNormBackwardScratch, sets_shape>;

const Register<forward<4>> kColumnForward("jax_norms_column_norm_forward_v1", kForwardSize);
const Register<backward<4>> kColumnBackward("jax_norms_column_norm_backward_v1", kBackwardSize);
const Register<forward<5>> kGroupForward("jax_norms_group_norm_forward_v2", kForwardSize);
const Register<backward<5>> kGroupBackward("jax_norms_group_norm_backward_v2", kBackwardSize);
const Register<forward<5, Saved::kForEachChannel>> kFirstGroupForward(
    "jax_norms_group_norm_forward_v1", kForwardSize);
const Register<backward<5, Saved::kForEachChannel>> kFirstGroupBackward(
    "jax_norms_group_norm_backward_v1", kBackwardSize);

}  // namespace
}  // namespace jax_norms

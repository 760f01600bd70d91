// Each op has one list of families, in order of preference, and its last can run anything that the
// others refuse. The thresholds are where two families took equal time on an H100.
#include "plan/policy.h"

#include <algorithm>
#include <numeric>

#include "plan/tuning.h"

namespace jax_norms {
namespace {

constexpr const char* kAllLatency = "the input is so small that its time is all latency";

// Has `implementation=None` use XLA, where that measured more than 10% faster.
Plan unless_xla(Plan plan, bool xla_is_faster, const char* reason) {
  if (xla_is_faster) plan.xla_reason = reason;
  return plan;
}

// Layer and RMS norm over the last axis.

constexpr const char* kNarrowRows = "the rows are so narrow that most of our threads would idle";

// Those that XLA gives to single threads, where we have at least four. Below this many, the time is
// all latency.
bool many_rows(RowsShape shape, int chunk) {
  return shape.segments * shape.rows >= 1 << 14 && chunk > 2;
}

// XLA sums a parameter's gradient quickly only over a width that is a power of two.
bool xla_wins_both_ways(RowsShape shape, int chunk) {
  return many_rows(shape, chunk) && chunk % shape.width == 0;
}

// Ragged rows also cost us masks. XLA needs a second pass for layer norm's statistics, if they are
// saved, and for wider rows.
bool xla_wins_forward(const RowNormForward& norm, int chunk) {
  const int64_t width = norm.shape.width;
  const bool saves = static_cast<bool>(norm.statistics.rstd);
  const int most_width = width % chunk != 0        ? (!norm.centered ? 31
                                                      : saves        ? 7
                                                                     : 15)
                         : norm.centered && !saves ? (chunk == 8 ? 24 : 8)
                                                   : 0;
  return xla_wins_both_ways(norm.shape, chunk) ||
         (many_rows(norm.shape, chunk) && width <= most_width);
}

constexpr const char* kUnpaired = "our threads would fetch the other half of each pair one by one";

bool rotates_unpaired(const auto& norm, int chunk) {
  const int64_t width = norm.shape.width;
  return norm.neighbours.rotary.cos && (width % (2 * chunk) != 0 || width > 512 * chunk);
}

// Group, instance and batch norm, and norms over a middle axis.

constexpr const char* kGroupFits = "a group fits the registers of a block";
constexpr const char* kShortRows = "the last axis is short, so whole rows move together";
constexpr const char* kLanePerColumn = "with a lane for each column, statistics stay in registers";
constexpr const char* kSampleOnChip = "the whole GPU holds a sample, so it is read once";
constexpr const char* kClusterHolds = "a cluster holds a group, so it is read once";
constexpr const char* kAnyShape = "it takes any shape, with a pass over the data for each step";

// On large inputs, tiles are quicker once a row has a few cache lines, or many if it is ragged.
// Forward, that holds only for whole chunks of 16-bit data.
bool group_in_registers_pays(ChannelsShape shape, bool forward, int chunk) {
  const int64_t row_chunks = shape.after / chunk;
  const bool tiles_win = shape.after % chunk == 0 ? row_chunks >= 32 && (!forward || chunk == 8)
                                                  : row_chunks >= 256 && !forward;
  return !(tiles_win && tuning::is_large(shape, chunk));
}

// Blocks that use little of a sector waste accesses, as do loads of parameters for every element.
// Training otherwise takes three or four launches, so one pays for longer.
bool low_latency_pays(const ChannelNorm& norm, bool applies, const Planner& planner) {
  const ChannelsShape shape = norm.shape;
  const auto [group_bits, slots, own] = tuning::small_groups(shape, planner);
  const int64_t run = shape.group_channels * shape.after;
  const bool one_entry = shape.group_channels == 1 && !shape.parameters_on_before;
  const bool trains = norm.job == Job::kBatchTraining && applies && shape.before > 1 &&
                      shape.group_size() << group_bits >= 256;
  return slots <= (run << group_bits < 4 ? 1 << 16
                   : !one_entry          ? 1 << 18
                   : run < kWarp         ? 1 << (trains ? 20 : 19)
                                         : 1 << (trains ? 22 : 20));
}

// Column tiles are quicker on long or aligned rows. A backward pass also goes along the rows, so it
// needs more of them, and its lanes share banks if their length is even.
bool row_tiles_pay(ColumnsShape shape, bool forward) {
  const int most_columns = shape.columns % 2              ? (forward ? 255 : 95)
                           : shape.columns % 4            ? 62
                           : forward || shape.columns % 8 ? 12
                                                          : 0;
  const int64_t min_rows = forward ? 16 : std::max<int64_t>(64, shape.columns * 3 / 2);
  return shape.columns <= most_columns && shape.rows >= min_rows &&
         shape.rows * shape.columns >= 256;
}

// Channel tiles are quicker on rows of one chunk, and on odd ones of less.
bool column_tiles_pay(const ChannelNorm& norm) {
  const int64_t bytes = norm.shape.channels * bytes_of(norm.x.dtype);
  return bytes % kWordBytes != 0 ? bytes > kChunkBytes - kWordBytes : bytes != kChunkBytes;
}

// Clusters are quicker on small samples or groups, and forward on a few MiB of samples up to 32x32,
// if their channels make tiles enough. Plain launches are quicker on small inputs, and on one
// sample of few channels for as long as the L2 cache holds it.
bool cooperative_pays(ChannelsShape shape, int arrays, int chunk) {
  const int64_t bytes = shape.elements() / chunk * kChunkBytes;
  if (shape.after > 1) return arrays * bytes / shape.groups() >= 600 << 10 && bytes >= 4 << 20;
  const bool lone = shape.samples == 1 && shape.channels <= 128;
  const bool many_tiles = arrays == 1 && shape.before <= 1024 && shape.statistics() >= 4096;
  const int mebibytes = lone ? 24 : many_tiles ? 10 : 4;
  return shape.before > 256 && bytes >= mebibytes << 20;
}

// Ragged rows move an element at a time, so two passes over joined ones are quicker than one.
bool resident_pays(ChannelNorm norm) {
  tuning::join_rows(norm, true);
  return !norm.joined();
}

// Cross-entropy.

// With few rows, what counts is how long one thread takes. Threads whose rows start in the same
// bank of shared memory take turns.
bool row_per_thread_pays(const CrossEntropy& loss) {
  constexpr int kBankBytes = 4;
  const int64_t row_bytes = loss.classes * bytes_of(loss.logits.dtype);
  const int64_t turns = ceil_div(std::gcd<int64_t>(row_bytes, kWarp * kBankBytes), kBankBytes);
  return loss.classes <= std::min(24 + loss.rows / 128, 224 / turns);
}

// A thread that loads single logits has fixed costs that XLA, which knows the classes, does not.
// With a gradient, XLA's extra passes cost it more.
Plan unless_xla(Plan plan, const CrossEntropy& loss) {
  const bool alone =
      loss.plain() && !loss.d_logits && !loss.statistics.peak && loss.positions() >= 1 << 20;
  const int most_classes = loss.inner == 1 ? 3 : loss.inner % 4 != 0 ? 2 : 0;
  return unless_xla(plan, alone && loss.classes <= most_classes,
                    "so few classes do not pay for a thread of ours");
}

// Token statistics and divergences.

constexpr const char* kFewClasses = "so few classes would leave most of our threads' work idle";

bool short_rows(const LogitRows& logits, int most_classes) {
  return logits.rows >= 1 << 14 && logits.classes <= most_classes;
}

}  // namespace

Plan select(const RowNormForward& norm, Planner& planner) {
  using namespace row_norm;
  const int64_t rows = norm.shape.rows, chunks = norm.shape.width / planner.dtypes.chunk();
  // Many blocks of a warp or two take longer to start than they save.
  const int64_t pieces = row_pieces(norm.shape.width, planner.dtypes.chunk());
  const bool few_rows =
      pieces < 4 * kWarp ? rows <= 256 : rows * pieces <= (pieces == chunks ? 1 << 19 : 3 << 19);
  // Blocks that start in order keep the accesses in flight close together, which is 4% faster than
  // persistent ones, as long as two of them fit a multiprocessor or there are no more.
  const bool any_block =
      is_light(norm.plain(), planner.dtypes.chunk()) || rows <= 2 * planner.device.multiprocessors;
  const bool blocks_overlap = any_block || chunks <= kMaxRegistersBlock / 2 * kMaxRegisterChunks;
  const Plan plan = planner.first_of<RowNormForward>(
      norm, {{kLowLatencyForward, few_rows, kAllLatency},
             {kRowInRegisters, blocks_overlap, "an aligned row fits the registers of a block"},
             {kPersistentForward, true,
              "a row of any alignment fits a block or a cluster, so it is read once"},
             {kSplitForward, true, "a row is wider than a cluster, so it is read twice"}});
  const int chunk = planner.dtypes.chunk();
  return unless_xla(unless_xla(plan, xla_wins_forward(norm, chunk), kNarrowRows),
                    rotates_unpaired(norm, chunk), kUnpaired);
}

Plan select(const RowNormBackward& norm, Planner& planner) {
  using namespace row_norm;
  // One thread sums all of a column, which beats a second launch on up to 32 rows.
  const Plan plan = planner.first_of<RowNormBackward>(
      norm, {{kLowLatencyBackward, norm.shape.rows <= 32, kAllLatency},
             {kPersistentBackward, true,
              "a row fits a block or a cluster, whose registers hold the columns' sums"},
             {kSplitBackward, true, "a row is wider than a cluster, so it is read twice"}});
  return unless_xla(plan, xla_wins_both_ways(norm.shape, planner.dtypes.chunk()), kNarrowRows);
}

// With channels last, a thread reads ten times as many bytes of vectors as of data. After
// measuring, tiles start with what the L2 cache still holds.
bool elementwise_pays(const ChannelNormForward& norm, const Planner& planner) {
  const int64_t chunks = norm.shape.elements() / planner.dtypes.chunk();
  return norm.shape.after == 1 ? chunks <= 1 << 17 : !norm.just_measured() || chunks <= 1 << 19;
}

Plan select(const ChannelNormForward& norm, Planner& planner) {
  using namespace channel_norm;
  const ChannelsShape shape = norm.shape;
  const int chunk = planner.dtypes.chunk();
  const Plan plan = planner.first_of<ChannelNormForward>(
      norm,
      {{kFewRows, shape.elements() <= 1 << 19, "a channel's few rows fit the lanes of a warp"},
       {kElementwise, elementwise_pays(norm, planner),
        "a chunk needs only its own channels' statistics"},
       {kGroupInRegistersForward, group_in_registers_pays(shape, true, chunk), kGroupFits},
       {kLowLatencyForward, low_latency_pays(norm, static_cast<bool>(norm.y), planner),
        kAllLatency},
       {kRowTilesForward, row_tiles_pay(shape.columns(), true), kShortRows},
       {kColumnTilesForward, column_tiles_pay(norm), kLanePerColumn},
       {kCooperativeForward, cooperative_pays(shape, 1, chunk), kSampleOnChip},
       {kResidentForward, resident_pays(norm), kClusterHolds},
       {kStreamedForward, true, kAnyShape}});
  // Our tiles have at least 8 rows. Statistics that are saved cost XLA as much as that wastes.
  const bool short_axis =
      norm.job == Job::kMiddleAxis && shape.before <= (shape.elements() <= 1 << 18 ? 7 : 4);
  return unless_xla(plan, short_axis && !norm.statistics.rstd,
                    "the axis is too short to fill our tiles");
}

Plan select(const ChannelNormBackward& norm, Planner& planner) {
  using namespace channel_norm;
  const ChannelsShape shape = norm.shape;
  const int chunk = planner.dtypes.chunk();
  // On a middle axis, one warp of kLowLatency sums a parameter's gradient over all columns.
  const bool few_columns = norm.job != Job::kMiddleAxis || shape.statistics() <= 16 * kWarp;
  return planner.first_of<ChannelNormBackward>(
      norm,
      {{kGroupInRegistersBackward, group_in_registers_pays(shape, false, chunk), kGroupFits},
       {kLowLatencyBackward, few_columns && low_latency_pays(norm, true, planner), kAllLatency},
       {kRowTilesBackward, row_tiles_pay(shape.columns(), false), kShortRows},
       {kColumnTilesBackward, column_tiles_pay(norm), kLanePerColumn},
       {kCooperativeBackward, cooperative_pays(shape, 2, chunk), kSampleOnChip},
       {kResidentBackward, resident_pays(norm), kClusterHolds},
       {kStreamedBackward, true, kAnyShape}});
}

Plan select(const CrossEntropy& loss, Planner& planner) {
  using namespace cross_entropy;
  const Plan plan = planner.first_of<CrossEntropy>(
      loss,
      {{kRowPerThread, row_per_thread_pays(loss), "the classes are too few to share among threads"},
       {kStagedRows, true, "the classes are on the last axis"},
       {kSplitColumns, tuning::split_columns(loss, planner).ranks > 1,
        "the positions alone would not fill the GPU, or would overflow its cache"},
       {kColumnPerThread, true, "the classes are on a middle axis"}});
  return unless_xla(plan, loss);
}

Plan select(const CrossEntropyTotal& loss, Planner& planner) {
  const Plan plan = planner.first_of<CrossEntropyTotal>(
      loss, {{cross_entropy::kColumnPerThreadTotal, true,
              "the classes are few, so it stores no loss for each row"}});
  return unless_xla(plan, loss);
}

Plan select(const TokenStatistics& problem, Planner& planner) {
  const Plan plan = planner.first_of<TokenStatistics>(
      problem, {{token_statistics::kStagedRows, true, "it takes any row in one read"}});
  return unless_xla(plan, short_rows(problem, 15), kFewClasses);
}

Plan select(const TokenGradient& problem, Planner& planner) {
  const Plan plan = planner.first_of<TokenGradient>(
      problem, {{token_statistics::kStagedRowsGradient, true, "it takes any row in one read"}});
  return unless_xla(plan, short_rows(problem, 15), kFewClasses);
}

Plan select(const Divergence& problem, Planner& planner) {
  const Plan plan = planner.first_of<Divergence>(
      problem, {{divergence::kStagedRows, true, "it takes any pair of rows"}});
  return unless_xla(plan, short_rows(problem, 31), kFewClasses);
}

Plan select(const LinearSoftmax& problem, Planner& planner) {
  const Plan plan = planner.first_of<LinearSoftmax>(
      problem, {{linear_softmax::kTensorCores, true,
                 "the softmax goes into the product's epilogue, so no pass reads the logits"}});
  return unless_xla(plan, !planner.forced && problem.rows * problem.classes < 1 << 24,
                    "a pass over so few logits costs less than our extra launches");
}

Plan select(const Pointwise& loss, Planner& planner) {
  const Plan plan = planner.first_of<Pointwise>(
      loss, {{pointwise::kElementwise, true, "it takes any shape in one pass"}});
  // XLA joins the two directions only if it has both, and the loss alone takes it about as long.
  const bool two_passes = loss.predictions.dtype == DType::kFloat16 && loss.summed;
  return unless_xla(plan, two_passes && loss.kind != PointwiseKind::kProbability,
                    "a float16 gradient would take us a second pass");
}

Plan select(const Sparsemax& problem, Planner& planner) {
  return planner.first_of<Sparsemax>(
      problem, {{sparsemax::kStagedRows, true, "it takes any row without a sort"}});
}

}  // namespace jax_norms

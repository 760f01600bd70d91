// The launch parameters of each family. A layout that is missing does not fit the GPU.
#pragma once

#include "layouts/column_tiles.h"
#include "layouts/cooperative_tiles.h"
#include "layouts/row_tiles.h"
#include "layouts/staged_rows.h"
#include "plan/policy.h"

namespace jax_norms::tuning {

// The variants are in ascending order. With `split`, no blocks reduce together.
using Variants = std::initializer_list<PersistentVariant>;
std::optional<PersistentRows> persistent_rows(const RowNormForward& norm, Variants variants,
                                              bool split, const Planner& planner);
std::optional<PersistentRows> persistent_rows(const RowNormBackward& norm, Variants variants,
                                              bool split, const Planner& planner);

// For each thread of a row, or a group, that is in registers.
int register_chunks(const RowNormForward& norm, const Planner& planner);
int register_chunks(ChannelsShape shape, bool forward, const Planner& planner);
bool is_large(ChannelsShape shape, int chunk);

struct SmallGroups {
  int group_bits;  // A block has 2^group_bits groups.
  int64_t slots;   // The elements, and the lanes that short groups leave idle.
  int own;         // Elements for each thread.
};
SmallGroups small_groups(ChannelsShape shape, const Planner& planner);
int elementwise_threads(int64_t chunks);

std::optional<RowTiles> row_tiles(ColumnsShape shape, RowTileNeeds needs, const Planner& planner);
std::optional<ColumnTiles> column_tiles(ColumnsShape shape, ColumnTileNeeds needs,
                                        const Planner& planner);
std::optional<CooperativeTiles> cooperative_tiles(ChannelsShape shape, CooperativeNeeds needs,
                                                  const Planner& planner);
std::optional<Tiling> resident_tiles(ChannelsShape shape, TileNeeds needs, const Planner& planner);
// For a single pass. One that measures has at most `most_parts` parts.
Tiling streamed_tiles(MatricesShape shape, TileNeeds needs, Phases phases, int64_t most_parts,
                      const Planner& planner);

// Short rows that are not whole chunks move slowly, but a norm of one sample can join them into
// longer ones. If that pays, this restates it with channels last: each position on `after` becomes
// a channel, or a few positions on `before` share a row. It returns the parts that a pass which
// `sums` has scratch memory for.
int64_t join_rows(ChannelNorm& norm, bool sums);

struct SoftmaxPasses {
  int arrays = 1;
  bool measures = false;  // Whether one sums over the row.
  bool revisits = false;  // Whether there are several.
  bool bound_by_instructions = false;
  int max_block = kMaxStagedBlock;
};
StagedRows softmax_rows(const LogitRows& logits, SoftmaxPasses passes, const Planner& planner);
StagedRows staged_rows(const Sparsemax& problem, const Planner& planner);

struct SplitColumns {
  int64_t ranks;      // Threads that share a position.
  int position_bits;  // A block has 2^position_bits positions.
};
SplitColumns split_columns(const CrossEntropy& loss, const Planner& planner);
int class_batch(const CrossEntropy& loss, const Planner& planner);
int total_iterations(const CrossEntropy& loss, int64_t tiles, const Planner& planner);

// Tiles of rows that meet every tile of classes before later ones start.
int64_t tile_rows_together(const LinearSoftmax& problem, const Planner& planner);

}  // namespace jax_norms::tuning

#include "common/row_stream.h"

#include <algorithm>

#include "common/tuning.h"

namespace jax_norms {

StreamChoices tuned(const char* kernel, StreamChoices chosen) {
  return {tuned(kernel, "batches", chosen.batches), tuned(kernel, "max_block", chosen.max_block),
          tuned(kernel, "stages", chosen.stages)};
}

Stream plan_stream(int64_t rows, int64_t width, StreamChoices choices, StreamNeeds needs) {
  const Device device = current_device();
  const int64_t thread_batches = ceil_div(chunks_per_row(width, needs.chunk), kBatchChunks);
  const int batch_bytes = needs.arrays * kBatchChunks * kChunkBytes;
  const int max_block =
      std::min({choices.max_block, kMaxStreamBlock, device.shared_bytes / batch_bytes}) / kWarp *
      kWarp;

  // Few rows fill the GPU only if each has more threads.
  const int64_t filling = ceil_div(int64_t{device.multiprocessors} * kMaxStreamBlock, rows);
  int64_t threads =
      std::min(thread_batches, std::max(ceil_div(thread_batches, choices.batches), filling));
  // Fewer lanes than this would read only part of each cache line.
  threads = std::max(threads, std::min<int64_t>(thread_batches, tuned("stream", "min_lanes", 8)));
  if (needs.reduces_rows) threads = std::min<int64_t>(threads, max_block * device.max_cluster);

  Stream stream = {.rows = rows, .width = width, .arrays = needs.arrays};
  stream.team = shape_team(threads, max_block, needs.reduces_rows ? device.max_cluster : 1, rows);
  stream.batches = ceil_div(thread_batches, int64_t{stream.team.threads} * stream.team.blocks);
  const int room = device.shared_bytes / (stream.team.block_threads() * batch_bytes);
  const bool keeps_row = needs.revisits && stream.batches <= room;
  stream.stages = keeps_row ? stream.batches : std::min({choices.stages, stream.batches, room});
  return stream;
}

}  // namespace jax_norms

// One block's part in CooperativeTiles: how it exchanges sums with the rest of its worker.
//
// Each block posts its sums for every group. One block merges each group, in the order of the
// parts, and posts the result for all. No slot is written again before it has been read, since a
// block posts in a round only when it has every result of the round before.
#pragma once

#include <cooperative_groups.h>

#include "device/two_pass_pipeline.cuh"
#include "layouts/channel_tiles.cuh"
#include "layouts/cooperative_tiles.h"

namespace jax_norms {

template <typename Block>
class GridExchange {
 public:
  // Scratch memory may hold the messages of an earlier launch, so this clears the block's slots.
  __device__ GridExchange(const CooperativeTiles& layout, const Block& tile)
      : layout_(layout),
        tile_(tile),
        slots_(layout.slots + tile.matrix * layout.groups * (layout.tiling.parts + 1)) {
    for (int group = threadIdx.x; group < layout.groups; group += blockDim.x) {
      *own_slot(group) = {};
      if (tile.part == 0) merged_slots()[group] = {};
    }
    cleared_ = cooperative_groups::this_grid().barrier_arrive();
  }

  // Starts the loads. Every thread calls this once, before the first `post`.
  template <typename Fetch>
  __device__ __forceinline__ TwoPassPipeline<Block, Fetch> start(Fetch fetch) {
    const uint64_t start = nanoseconds() + tile_.matrix * layout_.stagger;
    while (nanoseconds() < start) __nanosleep(100);
    const MatricesShape& shape = layout_.tiling.shape;
    const int iterations =
        (static_cast<uint32_t>(shape.matrices) - tile_.matrix - 1) / layout_.workers + 1;
    TwoPassPipeline<Block, Fetch> result(tile_, iterations,
                                         layout_.workers * shape.positions * shape.channels, fetch);
    cooperative_groups::this_grid().barrier_wait(std::move(cleared_));
    return result;
  }

  // The matrix of this round.
  __device__ int64_t matrix() const { return tile_.matrix + (round_ - 1) * layout_.workers; }
  __device__ uint32_t round() const { return round_; }

  // One of the tables in shared memory. `receive` fills the first.
  __device__ Message* group_table(int which) const {
    return reinterpret_cast<Message*>(tile_.table() + layout_.group_tables) +
           which * layout_.groups;
  }

  // The group of one of this thread's channels.
  __device__ int group_of(int own) const {
    return Block::kOwn == 1 ? 0 : layout_.group_channels.quotient(tile_.lane * Block::kOwn + own);
  }

  // One thread of the block calls this for each group.
  __device__ void post(int group, Message message) const { send(own_slot(group), message); }

  // Merges this block's share of the groups. `combine(group, parts, count, rank, lanes)` returns a
  // group's result from `count` messages, and is called as in `Tile::share`; `count` is 0 past the
  // last group.
  template <typename Combine>
  __device__ __forceinline__ void merge(Combine combine) {
    const int parts = layout_.tiling.parts, first = tile_.part * layout_.merged_groups;
    const int merged = min(layout_.merged_groups, layout_.groups - first);
    __syncthreads();
    if (merged > 0) {
      Message* inbox = reinterpret_cast<Message*>(tile_.table() + layout_.tiling.table_size);
      collect(slots_ + first * parts, merged * parts, inbox);
      tile_.share(merged, [&](int nth, int rank, int lanes) {
        const Message result =
            combine(first + nth, inbox + nth * parts, nth < merged ? parts : 0, rank, lanes);
        if (nth < merged && rank == 0) send(merged_slots() + first + nth, result);
      });
    }
  }

  // Waits for every group's result, which ends the round.
  __device__ __forceinline__ void receive() {
    await_copies<0>();  // So that the whole block sees what was copied into the other tables.
    collect(merged_slots(), layout_.groups, group_table(0));
    ++round_;
  }

 private:
  __device__ static uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  __device__ Message* own_slot(int group) const {
    return slots_ + group * layout_.tiling.parts + tile_.part;
  }
  __device__ Message* merged_slots() const {
    return slots_ + layout_.groups * layout_.tiling.parts;
  }

  __device__ void send(Message* to, Message message) const {
    message.round = round_;
    uint64_t halves[2];
    memcpy(halves, &message, sizeof(message));
    asm volatile("{ .reg .b128 m; mov.b128 m, {%1, %2}; st.relaxed.gpu.global.b128 [%0], m; }"
                 :
                 : "l"(to), "l"(halves[0]), "l"(halves[1])
                 : "memory");
  }

  // Waits for this round's messages, and makes them visible to the whole block.
  __device__ __forceinline__ void collect(const Message* from, int count, Message* to) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      Message message;
      do {
        uint64_t halves[2];
        asm volatile("{ .reg .b128 m; ld.relaxed.gpu.global.b128 m, [%2]; mov.b128 {%0, %1}, m; }"
                     : "=l"(halves[0]), "=l"(halves[1])
                     : "l"(from + i)
                     : "memory");
        memcpy(&message, halves, sizeof(message));
      } while (message.round != round_);
      to[i] = message;
    }
    __syncthreads();
  }

  const CooperativeTiles& layout_;
  const Block& tile_;
  Message* const slots_;
  uint32_t round_ = 1;
  cooperative_groups::grid_group::arrival_token cleared_;
};

}  // namespace jax_norms

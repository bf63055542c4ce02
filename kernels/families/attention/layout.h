// How attention and products of activations divide among blocks, and what shared memory they take.
#pragma once

#include "kernels/device/queue.h"
#include "kernels/problem/attention.h"

namespace convpack::cuda {

constexpr int kPanelRows = 64, kPanelWidth = 128, kPanelBytes = kPanelRows * kPanelWidth;

CONVPACK_PORTABLE constexpr int panels_for(int bytes) {
  return (bytes + kPanelWidth - 1) / kPanelWidth;
}

inline bool uses_warpgroups(DataType type, const Queue& queue) {
  return queue.device.has_wgmma && is_half(type) && queue.choice.preferred_kernel != "warps";
}

// A block has 64 queries for each of its warpgroups, and `columns` of their results. Its memory
// holds the queries, and then 64 keys and their values for each stage. Of heads that are too deep
// for that, it holds `part_bytes` at a time.
struct AttentionLayout {
  static constexpr int kWidestOnWarps = 128, kWidestOnWarpgroups = 256;

  AttentionLayout(const Attention& a, int widest, const Device& device) {
    const int element = size_of(a.type), room = device.shared_bytes_per_block;
    for (columns = 32; columns < std::min(a.columns, widest);) columns *= 2;
    const int value_bytes = panels_for(columns * element) * kPanelBytes;
    const int key_panels =
        std::clamp(panels_for(a.depth * element), 1, (room - value_bytes) / kPanelBytes / 2);
    part_bytes = key_panels * kPanelWidth, key_bytes = key_panels * kPanelBytes;
    stage_bytes = key_bytes + value_bytes;
    const bool is_whole = a.depth * element <= part_bytes;
    const int64_t pairs = int64_t{a.stack.count} * ceil_div(a.queries, 2 * kPanelRows);
    warpgroups = is_whole && a.queries > kPanelRows && pairs >= device.multiprocessors &&
                         2 * key_bytes + stage_bytes <= room
                     ? 2
                     : 1;
    stages =
        is_whole && a.keys > kPanelRows && warpgroups * key_bytes + 2 * stage_bytes <= room ? 2 : 1;
    bytes = warpgroups * key_bytes + stages * stage_bytes;
    query_tiles = Divisor(ceil_div(a.queries, warpgroups * kPanelRows));
    column_tiles = Divisor(ceil_div(a.columns, columns));
    blocks = a.stack.count * query_tiles.value() * column_tiles.value();
  }

  int columns, warpgroups, stages;
  int part_bytes, key_bytes, stage_bytes, bytes;
  Divisor query_tiles, column_tiles;
  int blocks;
};

// With wgmma. Both need what uses_warpgroups asks for.
void launch_on_warpgroups(const Attention& attention, const Queue& queue);
void launch_on_warpgroups(const Multiplication& multiplication, const Queue& queue);

}  // namespace convpack::cuda

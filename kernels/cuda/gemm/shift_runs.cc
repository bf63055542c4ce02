#include "kernels/cuda/gemm/shift_runs.h"

#include <cstdlib>

namespace convpack::cuda {
namespace {

std::optional<ShiftRuns::Entry> entry_for(Direction direction, const ShiftMap& map,
                                          const Image& x) {
  // Within the ring a channel stays where it is, as it does at a kept border.
  const bool is_ring = map.border == Border::kRing;
  const int ring[] = {0, map.ring_h, map.ring_w}, steps[] = {direction.t, direction.y, direction.x};
  const int lengths[] = {map.frames.value(), x.h, x.w};
  const int strides[] = {x.stride_n, x.stride_h, x.stride_w};
  ShiftRuns::Entry entry{};
  int moving_axes = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const int step = steps[axis], reach = is_ring ? ring[axis] : std::abs(step);
    if (reach > Margins::kLargest || std::abs(step) > reach) return std::nullopt;
    entry.needed |=
        Margins::along(axis, is_ring || step < 0 ? reach : 0, is_ring || step > 0 ? reach : 0);
    if (step == 0 || std::abs(step) >= lengths[axis]) continue;  // The second is never taken.
    entry.offset += step * strides[axis];
    if (map.border == Border::kWrap) {
      if (++moving_axes > 1) return std::nullopt;
      entry.offset_at_border =
          (step < 0 ? step + lengths[axis] : step - lengths[axis]) * strides[axis];
    }
  }
  return entry;
}

}  // namespace

std::optional<ShiftRuns> ShiftRuns::of(const Convolution& conv) {
  const ShiftMap& map = *conv.shift;
  if (!map.allows_vectors(conv.x, conv.type)) return std::nullopt;
  ShiftRuns table{map.border == Border::kZero, map.frames};
  const int width = kVectorBytes / size_of(conv.type);
  uint64_t filled = 0;
  for (int chunk = 0; chunk < conv.x.c / width; ++chunk) {
    const uint64_t index = map.direction_index[chunk * width];
    if (index >= kMaxDirections) return std::nullopt;
    table.slices[chunk / kChunksPerSlice] |= index << 8 * (chunk % kChunksPerSlice);
    const auto [t, y, x] = map.directions[index];
    if (t | y | x) table.moved_slices |= uint64_t{1} << std::min(chunk / kChunksPerSlice, 63);
    if (filled >> index & 1) continue;
    const auto entry = entry_for(map.directions[index], map, conv.x);
    if (!entry) return std::nullopt;
    table.directions[index] = *entry;
    filled |= uint64_t{1} << index;
  }
  return table;
}

}  // namespace convpack::cuda

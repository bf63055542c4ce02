#include "kernels/families/gemm_sm80/shift_runs.h"

#include <cstdlib>
#include <utility>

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
  if (map.border != Border::kZero) entry.flags = ShiftRuns::kExistsAtBorder;
  int moving_axes = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const int step = steps[axis], reach = is_ring ? ring[axis] : std::abs(step);
    if (reach > Margins::kLargest || std::abs(step) > reach) return std::nullopt;
    entry.needed |=
        Margins::along(axis, is_ring || step < 0 ? reach : 0, is_ring || step > 0 ? reach : 0);
    entry.flags |= static_cast<uint8_t>(step + ShiftRuns::kReach) << 8 * axis;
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

bool is_tap(Direction direction, Border border) {
  const int reach = std::max({std::abs(direction.t), std::abs(direction.y), std::abs(direction.x)});
  return reach <= (border == Border::kZero ? ShiftRuns::kReach : 0);
}

}  // namespace

std::optional<ShiftRuns> ShiftRuns::of(const Convolution& conv) {
  const ShiftMap& map = *conv.part<ShiftMap>();
  if (!map.allows_vectors(conv.x, conv.type)) return std::nullopt;
  ShiftRuns table{map.frames};
  const int width = kVectorBytes / size_of(conv.type), chunks = conv.x.c / width;
  table.directions[0].needed = Margins::kGuards;
  for (int chunk = 0, previous = -1; chunk < chunks; ++chunk) {
    const int index = map.direction_index[chunk * width], slice = chunk / kChunksPerSlice,
              lane = chunk % kChunksPerSlice;
    if (index >= kMaxDirections) return std::nullopt;
    table.slices[slice] |= uint64_t(1 + index) << 8 * lane;
    const bool is_new = index != std::exchange(previous, index),
               is_full = chunks >= (slice + 1) * kChunksPerSlice;
    if ((is_new && lane > 0) || !is_full || !is_tap(map.directions[index], map.border))
      table.mixed_slices |= uint64_t{1} << std::min(slice, 63);
    if (!is_new) continue;
    const auto entry = entry_for(map.directions[index], map, conv.x);
    if (!entry) return std::nullopt;
    table.directions[1 + index] = *entry;
  }
  return table;
}

}  // namespace convpack::cuda

#include "kernels/problem/shift_attributes.h"

#include <algorithm>
#include <numeric>

namespace convpack {

void ShiftAttributes::visit(AttributeVisitor& visit) {
  visit_each(visit, shifts_, frames_, border_, ring_, strides_, ceil_mode_);
}

void ShiftAttributes::check() {
  map_.border = checked_choice<Border>(border_, {{"zero", Border::kZero},
                                                 {"keep", Border::kKeep},
                                                 {"wrap", Border::kWrap},
                                                 {"ring", Border::kRing}});
  const auto ring = checked(ring_, 2, 0), strides = checked(strides_, 2, 1);
  map_.ring_h = ring[0];
  map_.ring_w = ring[1];
  map_.frames = Divisor(checked(frames_, 1));
  channels_ = read_runs();
  window_ = {{1, strides[0]}, {1, strides[1]}};
  checked_flag(ceil_mode_);
}

Extent ShiftAttributes::extent(const WindowAxis& axis) const {
  return ceil_mode_.value ? Extent{1, axis.stride - 1, axis.stride}
                          : Extent{1, 0, axis.stride, /*smallest_input=*/axis.stride};
}

// Gives the number of channels.
int ShiftAttributes::read_runs() {
  const std::vector<int64_t>& numbers = shifts_.value;
  require(!numbers.empty() && numbers.size() % 4 == 0, "attribute '", shifts_.name,
          "' needs four values for each run of channels");
  int channels = 0;
  map_.common_run = directions_ = 0;
  for (size_t at = 0; at < numbers.size(); at += 4) {
    const int count = checked({shifts_.name, numbers[at]}, 1, ShiftMap::kMaxChannels);
    require(channels + count <= ShiftMap::kMaxChannels, "attribute '", shifts_.name,
            "' covers more than ", ShiftMap::kMaxChannels, " channels");
    const auto offset = [&](int i) {
      return static_cast<int8_t>(
          checked({shifts_.name, numbers[at + i]}, -ShiftMap::kMaxOffset, ShiftMap::kMaxOffset));
    };
    const Direction direction{offset(1), offset(2), offset(3)};
    const auto is_same = [&](Direction other) {
      return other.t == direction.t && other.y == direction.y && other.x == direction.x;
    };
    const int index =
        std::find_if(map_.directions, map_.directions + directions_, is_same) - map_.directions;
    require(index < ShiftMap::kMaxDirections, "attribute '", shifts_.name, "' has more than ",
            ShiftMap::kMaxDirections, " directions");
    map_.directions[index] = direction;
    directions_ = std::max(directions_, index + 1);
    std::fill_n(map_.direction_index + channels, count, index);
    map_.common_run = std::gcd(map_.common_run, count);
    channels += count;
  }
  return channels;
}

ShiftMap ShiftAttributes::bind(const Image& x) const {
  ShiftMap map = map_;
  for (int i = 0; map.border == Border::kWrap && i < directions_; ++i) {
    map.directions[i].t %= map.frames.value();
    map.directions[i].y %= x.h;
    map.directions[i].x %= x.w;
  }
  return map;
}

}  // namespace convpack

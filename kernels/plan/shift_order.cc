// The fast loader takes 16 bytes at a time, so they must share a direction. ShiftResNet interleaves
// its directions, and nine equal groups rarely end on multiples of eight.
#include <map>
#include <numeric>

#include "kernels/plan/layers.h"

namespace convpack::plan {
namespace {

// L2 is read in sectors of 32 bytes, DRAM in bursts of 64, and both in lines of 128.
constexpr int kSectorBytes = 32, kBurstBytes = 64, kLineBytes = 128;

// With a stride, each input pixel serves only the directions of one phase. Those go together and
// fill whole units, so that little is fetched that is not used.
ChannelOrder padded_order(const ShiftAttributes& shift, Window strides, int element, int unit) {
  const auto pad = [element](ChannelOrder& order, int bytes) {
    order.resize(round_up<int>(order.size(), bytes / element), kNone);
  };
  const auto phase_of = [](int offset, int stride) { return (offset % stride + stride) % stride; };
  std::map<std::pair<int, int>, std::map<int, ChannelOrder>> groups;
  for (int channel = 0; channel < shift.channels(); ++channel) {
    const Direction direction = shift.map().direction(channel);
    groups[{phase_of(direction.y, strides.h.stride), phase_of(direction.x, strides.w.stride)}]
          [shift.map().direction_index[channel]]
              .push_back(channel);
  }
  // Half a line costs DRAM nearly as much as a whole one, so phases of whole lines go first.
  ChannelOrder whole_lines, others;
  for (const auto& [phase, directions] : groups) {
    ChannelOrder own;
    for (const auto& [index, channels] : directions) {
      own.insert(own.end(), channels.begin(), channels.end());
      pad(own, kVectorBytes);
    }
    pad(own, unit);
    ChannelOrder& part = own.size() * element % kLineBytes == 0 ? whole_lines : others;
    part.insert(part.end(), own.begin(), own.end());
  }
  whole_lines.insert(whole_lines.end(), others.begin(), others.end());
  return whole_lines;
}

}  // namespace

Window shift_window(const Graph& graph, const Layer& layer) {
  const auto [h, w] = graph[layer.shift].as<steps::Shift>()->attributes->window();
  const SlidingWindow& own = graph.product(layer.step).window;
  return {{1, h.stride * own.declared(1).stride}, {1, w.stride * own.declared(2).stride}};
}

ShiftMap reordered(ShiftMap map, int channels, const ChannelOrder& order) {
  if (order == in_order(channels, channels)) return map;
  const ShiftMap natural = map;
  map.common_run = order.size();
  for (int at = 0, source = 0; at < int(order.size()); ++at) {
    if (order[at] != kNone) source = order[at];
    map.direction_index[at] = natural.direction_index[source];
    if (at > 0 && map.direction_index[at] != map.direction_index[at - 1])
      map.common_run = std::gcd(map.common_run, at);
  }
  return map;
}

void align_shift(Layers& layers, int result) {
  constexpr double kMostGrowthForBursts = 1.05;
  const Graph& graph = layers.graph;
  Layer* layer = layers.at[result].get();
  Layer* source = layer && layer->shift != kNone ? layers.before(layer->x) : nullptr;
  if (!source || source->type != layer->type || graph.format(layer->x).type != layer->type ||
      source->leaves_program || source->finish.residual != kNone || source->depthwise ||
      source->squeeze || source->blocks || !graph.product(source->step).is_conv() ||
      graph.product(source->step).groups > 1) {
    return;
  }
  const ShiftAttributes& shift = *graph[layer->shift].as<steps::Shift>()->attributes;
  // An fp32 load takes four channels, but a convolution writes eight.
  const int element = std::min(size_of(layer->type), 2);
  if (shift.map().common_run * element % kVectorBytes == 0) return;

  const Window strides = shift_window(graph, *layer);
  ChannelOrder order = padded_order(shift, strides, element, kSectorBytes);
  const ChannelOrder bursts = padded_order(shift, strides, element, kBurstBytes);
  if (strides.h.stride + strides.w.stride > 2 &&
      bursts.size() <= kMostGrowthForBursts * order.size())
    order = bursts;
  // Padding is work for both layers, so it has to stay a small part of theirs.
  const size_t most = std::max(shift.channels() * 3 / 2, shift.channels() + 64);
  if (order.size() <= std::min<size_t>(most, ShiftMap::kMaxChannels))
    source->y_order = layer->x_order = order, source->feeds_shift = true;
}

}  // namespace convpack::plan

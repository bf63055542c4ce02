// The fusions that spare a resize, a pixel shuffle or a pad its own pass over memory.
#include "kernels/plan/layers.h"

namespace convpack::plan {
namespace {

// Whether each input along that axis becomes two outputs.
bool doubles(const Graph& graph, int step, int axis) {
  const steps::Resize& resize = *graph[step].as<steps::Resize>();
  const int64_t inputs = graph.shape(graph[step].x)[axis];
  AxisSampler sampler = resize.sampler;
  sampler.scale = resize.scales.empty() ? 2 : resize.scales[axis];
  sampler.inputs = inputs, sampler.outputs = 2 * inputs;
  bool found = sampler.sampling == Sampling::kNearest && inputs <= kMaxAttribute &&
               graph.shape(step)[axis] == 2 * inputs;
  for (int i = 0; found && i < sampler.outputs; ++i) found = sampler.at<1>(i).index[0] == i / 2;
  return found;
}

bool leaves_alone(const Graph& graph, int step, int axis) {
  const std::vector<float>& scales = graph[step].as<steps::Resize>()->scales;
  return graph.shape(step)[axis] == graph.shape(graph[step].x)[axis] &&
         (scales.empty() || scales[axis] == 1);
}

bool sums_of_four_fit(const steps::Constant& weights) {
  constexpr uint16_t kMagnitude = 0x7fff, kHalf8192 = 0x7000;
  if (weights.type != DataType::kFloat16) return true;
  const auto* bits = static_cast<const uint16_t*>(weights.data);
  uint16_t largest = 0;
  for (int i = 0; i < weights.elements; ++i)
    largest = std::max<uint16_t>(largest, bits[i] & kMagnitude);
  return largest < kHalf8192;
}

// Of the transposition between two reshapes, the second of which gives `y`.
std::optional<Blocks> blocks_of(const Graph& graph, int moved, const Shape& x, const Shape& y) {
  const int64_t size = y[2] / x[2], channels = y[1];
  if (y != Shape{x[0], channels, x[2] * size, x[3] * size}) return std::nullopt;
  const std::vector<int>& order = graph[moved].as<steps::Transpose>()->order;
  if (graph.shape(moved) != Shape{x[0], channels, x[2], size, x[3], size}) return std::nullopt;
  if (order == std::vector{0, 1, 4, 2, 5, 3}) return Blocks{int(size), int(size * size), 1};
  if (order == std::vector{0, 3, 4, 1, 5, 2}) return Blocks{int(size), 1, int(channels)};
  return std::nullopt;
}

}  // namespace

// nearest resize to twice the size -> 3x3. Taps that meet the same input add their weights, which
// leaves a 2x2 window for each of four phases of the result.
void upsampling_in_weights(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* layer = layers.at[step].get();
  if (!layer || is_integer(layer->type) || layer->is_fused() || layer->finish.residual != kNone)
    return;
  const steps::Product& product = graph.product(layer->step);
  const int resize = layer->x;
  if (product.kind != steps::Product::kConv || product.window.rank() != 2 || product.groups > 1 ||
      !graph[resize].is<steps::Resize>() || !graph[resize].program.empty() ||
      graph.sole_reader(resize) == kNone || graph.format(resize).type != layer->type) {
    return;
  }
  for (int axis : {2, 3}) {
    const WindowAxis own = product.window.bound(axis - 1, graph.shape(resize)[axis]);
    if (own.size != 3 || own.stride != 1 || own.dilation != 1 || own.pad_before != 1 ||
        own.pad_after != 1 || !leaves_alone(graph, resize, axis - 2) ||
        !doubles(graph, resize, axis)) {
      return;
    }
  }
  if (!sums_of_four_fit(graph.job.region.constant(product.weights))) return;
  layers.absorb(*layer, resize);
  layer->x = graph[resize].x, layer->upsamples = true;
}

// convolution -> pixel shuffle. One launch for each row of the squares writes it in its place.
void pixel_shuffle_in_stores(Layers& layers, int step) {
  constexpr int kLargestSquare = 4;
  const Graph& graph = layers.graph;
  if (!graph[step].is<steps::Reshape>() || graph[step].rank != 4) return;
  const int moved = graph[step].x, split = graph[moved].x;
  if (!graph[moved].is<steps::Transpose>() || !graph[split].is<steps::Reshape>() ||
      graph.sole_reader(moved) == kNone || graph.sole_reader(split) == kNone) {
    return;
  }
  const int source = graph[split].x;
  Layer* layer = layers.before(source);
  if (!can_reorder_filters(graph, layer)) return;
  const steps::Product& product = graph.product(layer->step);
  if (product.kind != steps::Product::kConv || product.window.rank() != 2 || product.channels < 8 ||
      graph.shape(step)[1] % 8 != 0) {
    return;
  }
  const auto blocks = blocks_of(graph, moved, graph.shape(source), graph.shape(step));
  if (!blocks || blocks->size > kLargestSquare) return;
  layer->blocks = blocks;
  for (int view : {split, moved}) layers.absorb(*layer, view);
  layers.extend(source, step);
}

std::array<Reflection, 2> reflections_of(const Graph& graph, int pad) {
  const auto at = [&](int index) -> int {
    return graph.job.shapes.value(graph[pad].as<steps::Pad>()->pads[index]);
  };
  return {{{at(2), at(6)}, {at(3), at(7)}}};
}

// norm -> reflecting pad
void reflection_in_norm(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const auto* pad = graph[step].as<steps::Pad>();
  const int norm = graph[step].x;
  if (!pad || pad->sampling != Sampling::kReflect || graph[step].rank != 4 ||
      !graph[step].program.empty() || !graph[norm].is<steps::Norm>() ||
      graph.format(step) != graph.format(norm)) {
    return;
  }
  for (int index = 0; index < 8; ++index) {
    const int64_t width = graph.job.shapes.value(pad->pads[index]);
    const int64_t most = index % 4 < 2 ? 0 : graph.shape(norm)[index % 4] / 2 - 1;
    if (width < 0 || width > std::min<int64_t>(most, kMaxAttribute)) return;
  }
  layers.pads[norm] = step;
}

}  // namespace convpack::plan

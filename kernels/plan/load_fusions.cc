// The steps before a 1x1 layer that it can apply as it loads its pixels, or take into its weights.
#include "kernels/plan/choice/cost.h"
#include "kernels/plan/fusing.h"

namespace convpack::plan {
namespace {

// The 1x1 at that step, if it alone reads a map of its own type.
Layer* pointwise_after_map(const Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* last = simple(layers.at[step].get());
  const bool fits = last && is_pointwise(graph, *last) && bare<steps::Map>(graph, last->x) &&
                    !layers.at[last->x] && layers.fates[last->x] == Layers::kOwn &&
                    graph.format(last->x).type == last->type;
  return fits ? last : nullptr;
}

// Against a launch of its own for `tensor`. `vary` gives the variation for an input.
template <class Vary>
bool gains_in_loads(const Graph& graph, int tensor, const std::vector<Layer*>& readers,
                    const Vary& vary) {
  constexpr double kSmall = 1 << 28;
  const Shape& shape = graph.shape(tensor);
  const int own_channels = graph.product(readers[0]->step).channels,
            channels = padded_width(own_channels);
  int all_filters = 0;
  for (const Layer* layer : readers)
    all_filters += padded_width(graph.product(layer->step).filters);
  const int64_t pixels = shape.elements() / own_channels;
  const int count = std::min(pixels, kMaxElements / std::max(channels, all_filters));
  const int each = std::min<int64_t>(count, std::max<int64_t>(pixels / shape[0], 1));
  const auto images_of = [&](int width) {
    return Image{nullptr, count / each, width, 1, each, each * width, 1, 0, width};
  };
  const Variation variation = vary(images_of(channels));
  // A small layer always gains by the launch that it saves, if it can still split its depth.
  const bool can_split = !std::holds_alternative<PixelNorm>(variation);
  if (can_split && 1.0 * pixels * channels * all_filters < kSmall) return true;

  // A launch before a layer also gives its weights time to arrive.
  const cuda::Device& device = graph.job.queue.device;
  double cost = cuda::pass_microseconds({nullptr, all_filters, channels}, readers[0]->type, device);
  for (const Layer* layer : readers) {
    Convolution probe{layer->type, images_of(channels), nullptr, channels, {}, 1};
    probe.epilogue.y = probe.epilogue.residual =
        images_of(padded_width(graph.product(layer->step).filters));
    probe.epilogue.activation = layer->finish.compiled();
    probe.epilogue.residual_place = layer->finish.place;
    probe.variation = &variation;
    cost += cuda::cost_of_adjusting_loads(probe, graph.job.queue);
  }
  return cost < cuda::map_microseconds(images_of(channels), readers[0]->type, device);
}

// Whether only unfused 1x1 layers and products read the tensor, or views of it, and all have their
// channels along that axis.
bool collect_readers(const Layers& layers, int tensor, int axis, std::vector<Layer*>& found,
                     int views_left = 4) {
  constexpr size_t kMostReaders = 4;
  const Graph& graph = layers.graph;
  const Shape& shape = graph.shape(tensor);
  for (int reader : graph.readers(tensor)) {
    const auto* transpose = graph[reader].as<steps::Transpose>();
    if (transpose || graph[reader].is<steps::Reshape>()) {
      const int moved =
          transpose ? inverse(transpose->order)[axis] : same_axis(shape, axis, graph.shape(reader));
      if (views_left == 0 || moved == kNone || graph.shape(reader)[moved] != shape[axis] ||
          !layers.is_free(reader) ||
          !collect_readers(layers, reader, moved, found, views_left - 1)) {
        return false;
      }
      continue;
    }
    Layer* layer = simple(layers.at[reader].get());
    if (!layer || layer->x != tensor || layer->type != graph.format(tensor).type ||
        layer->finish.residual == tensor || !layer->x_order.empty() || !layer->addends.empty() ||
        found.size() == kMostReaders) {
      return false;
    }
    const bool is_conv = graph.product(layer->step).is_conv();
    if (is_conv ? !is_pointwise(graph, *layer) || axis != 1 : axis != shape.rank - 1) return false;
    found.push_back(layer);
  }
  return true;
}

void fold_into(Layers& layers, const std::vector<Layer*>& readers, const FoldedNorm& norm) {
  for (Layer* layer : readers) layer->folded_norm = norm;
  layers.fates[norm.step] = Layers::kPassedThrough, readers[0]->steps.push_back(norm.step);
}

}  // namespace

// times a factor for each image and channel -> 1x1
void gate_in_loads(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* last = pointwise_after_map(layers, step);
  if (!last || graph[last->x].program.size() != 1 || graph[last->x].program[0].op != Op::kMul)
    return;
  const std::vector<int> operands = graph[last->x].reads();
  const Shape& shape = graph.shape(last->x);
  for (size_t i = 0; operands.size() == 2 && i < 2; ++i) {
    const int x = operands[i], gate = operands[1 - i];
    if (graph.shape(x) == shape && graph.shape(gate) == Shape{shape[0], shape[1], 1, 1} &&
        graph.format(x).type == last->type && graph.format(gate).type == last->type &&
        gains_in_loads(graph, last->x, {last}, [](const Image&) { return Gate{}; })) {
      layers.absorb(*last, last->x);
      last->x = x, last->gate = gate;
      return;
    }
  }
}

// norm and ReLU -> 1x1
void norm_in_loads(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* last = pointwise_after_map(layers, step);
  const int source = last ? source_of_map(graph, last->x) : kNone;
  if (source == kNone || graph.format(source).type != last->type) return;
  auto finish = match_finish(graph, last->x, source, 1, Affine(graph.shape(source)[1]));
  if (!finish || !finish->is_plain() || finish->activation != Activation::kRelu ||
      finish->float8_scale)
    return;
  alignas(kVectorBytes) const float some_table = 0;
  if (!gains_in_loads(graph, last->x, {last},
                      [&](const Image& x) { return Join{{x}, {}, &some_table}; }))
    return;
  layers.absorb(*last, last->x);
  last->x = source, last->norm = std::move(finish->before);
}

// layer norm -> [views] -> 1x1 layers or products
void layer_norm_in_loads(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const auto* norm = graph[step].as<steps::Norm>();
  if (!norm || !graph.job.queue.device.has_wgmma || norm->groups > 0 || norm->axes.size() != 1 ||
      norm->measure != Measure::kDeviation || !layers.is_free(step) ||
      graph.shape(step) != graph.shape(graph[step].x) ||
      graph.format(step) != graph.format(graph[step].x)) {
    return;
  }
  const int axis = norm->axes[0];
  const int64_t channels = graph.shape(step)[axis];
  std::vector<Layer*> readers;
  if (channels < PixelNorm::kLeastChannels || channels % kFilterAlignment != 0 ||
      !collect_readers(layers, step, axis, readers)) {
    return;
  }
  const auto finish = match_finish(graph, step, kNone, axis, Affine(channels));
  const auto adds = [](const Layer* layer) { return layer->finish.residual != kNone; };
  const PixelNorm standardizes{norm->epsilon};
  if (finish && finish->is_affine() && std::none_of(readers.begin(), readers.end(), adds) &&
      gains_in_loads(graph, step, readers, [&](const Image&) { return standardizes; })) {
    fold_into(layers, readers, {step, finish->before, standardizes});
  }
}

// a scale and a bias for each channel -> [views] -> 1x1 layers or products
void norm_in_weights(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const int source = source_of_map(graph, step), rank = graph.shape(step).rank;
  if (source == kNone || !layers.is_free(step) || graph.format(step) != graph.format(source))
    return;
  for (int axis = 0; axis < rank; ++axis) {
    std::vector<Layer*> readers;
    if (!collect_readers(layers, step, axis, readers)) continue;
    const auto finish = match_finish(graph, step, source, axis, Affine(graph.shape(step)[axis]));
    if (finish && finish->is_affine()) return fold_into(layers, readers, {step, finish->before});
  }
}

}  // namespace convpack::plan

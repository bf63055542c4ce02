// Joins steps into one launch. A fusion gets the step of the last result, and changes the layers if
// it applies. scripts/fusion_gains.py measures what each gains.
#include "kernels/families/stem/stem.h"
#include "kernels/plan/choice/cost.h"
#include "kernels/plan/fusing.h"

namespace convpack::plan {
namespace {

using steps::Product;

// shift -> [transpose to channels-last] -> 1x1 or product
void shift_in_loads(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* layer = layers.at[step].get();
  if (!layer || (is_integer(layer->type) && (size_of(layer->type) > 1 || layer->leaves_program ||
                                             !is_integer(graph.format(step).type)))) {
    return;
  }
  const auto* transpose = bare<steps::Transpose>(graph, layer->x);
  const bool is_product = !graph.product(layer->step).is_conv() && transpose &&
                          transpose->order == std::vector{0, 2, 3, 1};
  const int source = is_product ? graph[layer->x].x : layer->x;
  const auto* shift = bare<steps::Shift>(graph, source);
  if (!shift || !(is_product || is_strided_pointwise(graph, *layer))) return;
  const auto [h, w] = shift->attributes->window();
  const auto [own_h, own_w] = window_of(graph, *layer);
  // Rounding before the shift is the same as after it, but a grid must stay as it is.
  const bool keeps_values = graph.format(source) == graph.format(graph[source].x) ||
                            (!is_integer(layer->type) && graph.format(source).type == layer->type);
  if (!keeps_values || std::max(int64_t{h.stride} * own_h.stride,
                                int64_t{w.stride} * own_w.stride) > kMaxAttribute) {
    return;
  }
  if (is_product) layers.absorb(*layer, layer->x);
  layers.absorb(*layer, source);
  layer->shift = source, layer->x = graph[source].x;
}

bool fits_stem(const Graph& graph, const Layer& layer, std::optional<PoolAfter> pool, int result) {
  const Product& product = graph.product(layer.step);
  const Shape& y = graph.shape(result);
  if (!is_image_conv(graph, layer) || product.groups > 1 || layer.shift != kNone ||
      product.channels > cuda::StemLayout::kChannels) {
    return false;
  }
  const Variation ends = StemEnds{std::nullopt, pool};
  Convolution probe{layer.type};
  probe.window = window_of(graph, layer), probe.variation = &ends;
  probe.epilogue.y = {nullptr, 1, product.filters, int(y[2]), int(y[3])};
  return cuda::StemLayout({cuda::ConvPath::kStem, 1}, probe, graph.job.queue.device).fits;
}

// first convolution -> max-pool
void stem_with_pool(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const auto* pool = graph[step].as<steps::Pool>();
  Layer* stem = pool ? simple(layers.before(graph[step].x)) : nullptr;
  if (!stem || stem->finish.residual != kNone || !graph[step].program.empty() ||
      pool->reduction != Reduction::kMax || pool->window.is_dilated() ||
      graph.format(step).type != stem->type) {
    return;
  }
  const Window window{pool->window.declared(1), pool->window.declared(2)};
  const bool is_small = std::max({window.h.size, window.w.size, window.h.stride,
                                  window.w.stride}) <= PoolAfter::kMaxSize;
  if (!is_small || !fits_stem(graph, *stem, PoolAfter{window}, step)) return;
  stem->pool = step;
  layers.extend(graph[step].x, step);
}

// uint8 or fp32 picture -> [transposes, scales and biases] -> first convolution
void picture_in_loads(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* stem = layers.at[step].get();
  if (!stem || is_integer(stem->type) ||
      graph.job.shapes.of_core(stem->step) != graph.shape(stem->step) ||
      !(is_half(stem->type) || graph.job.queue.allow_tf32) ||
      !(stem->pool != kNone || fits_stem(graph, *stem, std::nullopt, step))) {
    return;
  }
  const int channels = graph.product(stem->step).channels;
  Affine conversion(channels);
  std::vector<int> maps;
  int tensor = stem->x;
  for (int axis = 1; graph.sole_reader(tensor) != kNone && !layers.at[tensor];) {
    if (const auto* transpose = graph[tensor].as<steps::Transpose>()) {
      axis = transpose->order[axis], tensor = graph[tensor].x;
      continue;
    }
    const int source = source_of_map(graph, tensor);
    auto finish = source == kNone || is_integer(graph.format(tensor).type)
                      ? std::nullopt
                      : match_finish(graph, tensor, source, axis, Affine(channels));
    if (!finish || !finish->is_affine()) break;
    finish->before.append(conversion);
    conversion = finish->before, maps.push_back(tensor), tensor = source;
  }
  const Format& format = graph.format(tensor);
  if ((format.type != DataType::kUInt8 && format.type != DataType::kFloat32) ||
      (maps.empty() && format.type == stem->type)) {
    return;
  }
  Affine grid(channels);
  grid.scale.assign(channels, format.scale),
      grid.bias.assign(channels, -1.0 * format.zero * format.scale);
  grid.append(conversion);
  if (!grid.fits_floats()) return;
  stem->conversion = grid;
  for (int map : maps) layers.fates[map] = Layers::kPassedThrough, stem->steps.push_back(map);
}

// global average -> 1x1 -> 1x1, with any reshapes between them
void squeeze_excite(Layers& layers, int step) {
  // Each image reads all of the weights again. With more, two matrix products are faster. A few
  // images have a whole cluster each, which loads them while the kernel before it runs.
  constexpr int kMostWeightBytes = 1 << 18, kFewImages = 8;
  const Graph& graph = layers.graph;
  std::vector<int> reshapes;
  const auto source_of = [&](const Layer& layer) {
    int tensor = layer.x;
    while (bare<steps::Reshape>(graph, tensor))
      reshapes.push_back(tensor), tensor = graph[tensor].x;
    return tensor;
  };
  const auto is_dense = [&](const Layer* layer) {
    return layer && layer->finish.is_plain() &&
           (is_pointwise(graph, *layer) || !graph.product(layer->step).is_conv()) &&
           graph.shape(layer->x).elements(1) == graph.product(layer->step).channels;
  };
  Layer* last = unfused(layers.at[step].get());
  const int middle = is_dense(last) ? source_of(*last) : kNone;
  const Layer* squeeze = middle != kNone ? inner_layer(layers, *last, middle) : nullptr;
  if (!is_dense(squeeze)) return;
  const int mean = source_of(*squeeze);
  if (!bare<steps::Reduce>(graph, mean) || !graph.is_global_average(mean)) return;
  const Shape& x = graph.shape(graph[mean].x);
  const int64_t hidden = graph.product(squeeze->step).filters;
  const bool is_few = x[0] <= kFewImages && graph.job.queue.device.largest_cluster >= 8;
  if (graph.product(squeeze->step).channels != x[1] || graph.product(last->step).filters != x[1] ||
      graph.product(last->step).channels != hidden || x.elements() == 0 ||
      graph.format(graph[mean].x).type != last->type || is_integer(graph.format(mean).type) ||
      2 * x[1] * hidden * size_of(last->type) > kMostWeightBytes * (is_few ? 4 : 1) ||
      std::max(x[1], hidden) > Excitation::kMaxChannels) {
    return;
  }
  last->squeeze = layers.absorb(*last, middle);
  for (int other : reshapes) layers.absorb(*last, other);
  layers.absorb(*last, mean);
  last->x = graph[mean].x;
}

// The 1x1 at that step, if it alone reads a map of its own type.
Layer* pointwise_after_map(const Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* last = simple(layers.at[step].get());
  const bool fits = last && is_pointwise(graph, *last) && bare<steps::Map>(graph, last->x) &&
                    !layers.at[last->x] && layers.fates[last->x] == Layers::kOwn &&
                    graph.format(last->x).type == last->type;
  return fits ? last : nullptr;
}

// `vary` gives the variation for an input. A small layer always gains, by the launch that it saves.
template <class Vary>
bool gains_in_loads(const Graph& graph, const Layer& layer, const Vary& vary) {
  constexpr double kSmall = 1 << 28;
  const Shape& shape = graph.shape(layer.x);
  const int channels = padded_width(shape[1]),
            filters = padded_width(graph.product(layer.step).filters);
  const int64_t pixels = shape.elements() / shape[1];
  if (1.0 * pixels * channels * filters < kSmall) return true;
  const int count = std::min(pixels, kMaxElements / std::max(channels, filters));
  const auto row_of = [&](int width) { return Image{nullptr, 1, width, 1, count, 0, 1, 0, width}; };
  const Variation variation = vary(row_of(channels));
  Convolution probe{layer.type, row_of(channels), nullptr, channels, {}, 1};
  probe.epilogue.y = probe.epilogue.residual = row_of(filters), probe.variation = &variation;
  probe.epilogue.activation = layer.finish.compiled();
  probe.epilogue.residual_place = layer.finish.place;
  return cuda::gains_by_adjusting_loads(probe, graph.job.queue);
}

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
        gains_in_loads(graph, *last, [](const Image&) { return Gate{}; })) {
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
  const float some_table = 0;
  if (!gains_in_loads(graph, *last, [&](const Image& x) { return Join{{x}, {}, &some_table}; }))
    return;
  layers.absorb(*last, last->x);
  last->x = source, last->norm = std::move(finish->before);
}

// 1x1, plus a 1x1 shortcut: one product over both inputs
void projection_shortcut(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* last = simple(layers.at[step].get());
  if (!last || last->finish.place != Residual::kBefore) return;
  Finish& finish = last->finish;
  const Layer* other = inner_layer(layers, *last, finish.residual);
  // Weights keep their values, so the two sums must share a scale.
  if (!other || !other->finish.is_affine() || !is_strided_pointwise(graph, *last) ||
      !is_strided_pointwise(graph, *other) ||
      !(is_pointwise(graph, *last) || is_pointwise(graph, *other)) ||
      graph.shape(finish.residual) != graph.shape(step) ||
      other->finish.before.scale != finish.before.scale) {
    return;
  }
  last->shortcut = layers.absorb(*last, std::exchange(finish.residual, kNone));
  finish.place = Residual::kNone;
  for (size_t i = 0; i < finish.before.bias.size(); ++i)
    finish.before.bias[i] += other->finish.before.bias[i];
}

// In order of preference, where two would take the same step.
constexpr std::pair<const char*, void (*)(Layers&, int)> kFusions[] = {
    {"parallel_branches", parallel_branches},
    {"requantization", requantization},
    {"byte_lookup", byte_lookup},
    {"shift_in_loads", shift_in_loads},
    {"stem_with_pool", stem_with_pool},
    {"picture_in_loads", picture_in_loads},
    {"squeeze_excite", squeeze_excite},
    {"inverted_residual", inverted_residual},
    {"separable", separable},
    {"expanded_depthwise", expanded_depthwise},
    {"means_in_depthwise", means_in_depthwise},
    {"narrow_mlp", narrow_mlp},
    {"finish_before_concat", finish_before_concat},
    {"gate_in_loads", gate_in_loads},
    {"norm_in_loads", norm_in_loads},
    {"projection_shortcut", projection_shortcut},
    {"upsampling_in_weights", upsampling_in_weights},
    {"pixel_shuffle_in_stores", pixel_shuffle_in_stores},
    {"reflection_in_norm", reflection_in_norm},
    {"aligned_shift", align_shift},
    {"aligned_slices", align_slices},
    {"aligned_heads", align_heads},
    {"aligned_concat", align_concat},
    {"moves_in_norm", moves_in_norm},
};

}  // namespace

std::vector<std::string> fusion_names() {
  std::vector<std::string> names;
  for (const auto& fusion : kFusions) names.push_back(fusion.first);
  return names;
}

void fuse(Layers& layers) {
  const Graph& graph = layers.graph;
  for (const auto& [name, fusion] : kFusions) {
    if (!graph.allows(name)) continue;
    for (int step = 0; step < graph.size(); ++step) {
      if (graph.is_needed(step) && graph.shape(step).elements() > 0) fusion(layers, step);
    }
  }
}

}  // namespace convpack::plan

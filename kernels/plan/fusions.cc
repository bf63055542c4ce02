// Joins steps into one launch. A fusion gets the step of the last result, and changes the layers if
// it applies. scripts/fusion_gains.py measures what each gains.
#include "kernels/plan/chaining.h"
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

// global average -> 1x1 -> 1x1, with any reshapes between them
void squeeze_excite(Layers& layers, int step) {
  // With more, two matrix products are faster. A few images have a whole cluster each.
  constexpr int kMostWeightBytes = 1 << 19, kFewImages = 8;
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
      2 * x[1] * hidden * size_of(last->type) > kMostWeightBytes * (is_few ? 2 : 1) ||
      std::max(x[1], hidden) > Excitation::kMaxChannels) {
    return;
  }
  last->squeeze = layers.absorb(*last, middle);
  for (int other : reshapes) layers.absorb(*last, other);
  layers.absorb(*last, mean);
  last->x = graph[mean].x;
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
    {"rounded_gate", rounded_gate},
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
    {"layer_norm_in_loads", layer_norm_in_loads},
    {"norm_in_weights", norm_in_weights},
};

}  // namespace

std::vector<std::string> fusion_names() {
  std::vector<std::string> names;
  for (const auto& fusion : kFusions) names.push_back(fusion.first);
  names.insert(names.end(), {kChainsShortcut, kChainsNext});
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

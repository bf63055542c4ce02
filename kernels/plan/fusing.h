// What many fusions ask of a layer or a step.
#pragma once

#include "kernels/plan/layers.h"

namespace convpack::plan {

// A layer in floats that has taken over nothing yet, and stores its own result.
inline Layer* unfused(Layer* layer) {
  return layer && !is_integer(layer->type) && !layer->is_fused() && !layer->leaves_program
             ? layer
             : nullptr;
}

// Most fused kernels have only 16 bits.
inline Layer* simple(Layer* layer) {
  return unfused(layer) && is_half(layer->type) ? layer : nullptr;
}

inline Window window_of(const Graph& graph, const Layer& layer) {
  const SlidingWindow& window = graph.product(layer.step).window;
  return {window.declared(1), window.declared(2)};
}

inline bool is_image_conv(const Graph& graph, const Layer& layer) {
  const steps::Product& product = graph.product(layer.step);
  return product.kind == steps::Product::kConv && product.window.rank() == 2;
}

inline bool is_strided_pointwise(const Graph& graph, const Layer& layer) {
  return is_image_conv(graph, layer) && graph.product(layer.step).groups == 1 &&
         window_of(graph, layer).is_pointwise();
}

inline bool is_pointwise(const Graph& graph, const Layer& layer) {
  const auto [h, w] = window_of(graph, layer);
  return is_strided_pointwise(graph, layer) && h.stride == 1 && w.stride == 1;
}

// The unfused layer that feeds `last` alone, with no more than an activation.
inline Layer* inner_layer(const Layers& layers, const Layer& last, int tensor) {
  Layer* layer = unfused(layers.before(tensor));
  return layer && layer->type == last.type && layer->finish.is_plain() ? layer : nullptr;
}

// Whether nothing else reads the step, which is of that kind and has no program after a core.
template <class Kind>
const Kind* bare(const Graph& graph, int step) {
  const bool is_bare = graph[step].program.empty() || graph[step].is<steps::Map>();
  return is_bare && graph.sole_reader(step) != kNone ? graph[step].as<Kind>() : nullptr;
}

}  // namespace convpack::plan

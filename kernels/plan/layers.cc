#include "kernels/plan/layers.h"

#include <numeric>

namespace convpack::plan {
namespace {

// Bytes with another sign than the result's take a copy, but then have the fast kernels.
Format stored_like(const Format& x, const Format& result) {
  if (size_of(x.type) > 1 || size_of(result.type) > 1 || x.type == result.type) return x;
  const int shift = x.lowest < 0 ? 128 : x.highest > 127 ? -128 : 0;
  return {result.type, x.scale, x.zero + shift, x.lowest + shift, x.highest + shift};
}

std::unique_ptr<Layer> layer_of(const Graph& graph, int step) {
  const steps::Product& product = graph.product(step);
  const Format& x = graph.format(graph[step].x);
  const DataType weights = graph.job.region.constant(product.weights).type;
  const Format operand = is_integer(weights) ? stored_like(x, graph.format(step)) : Format{weights};
  const DataType type = operand.type;
  const auto start = [&] { return core_affine(graph, product, operand.scale); };
  std::optional<Finish> finish =
      match_finish(graph, step, kNone, product.is_conv() ? 1 : graph[step].core_rank - 1, start());
  const bool fits = finish && can_write(type, *finish, graph.format(step), graph);
  return std::make_unique<Layer>(Layer{step,
                                       graph[step].x,
                                       type,
                                       operand,
                                       fits ? std::move(*finish) : Finish{start()},
                                       !fits,
                                       {step}});
}

}  // namespace

Affine core_affine(const Graph& graph, const steps::Product& product, float x_scale) {
  Affine affine(product.filters);
  for (auto [number, row] :
       {std::pair{product.scale, &affine.scale}, {product.bias, &affine.bias}}) {
    if (number == kNone) continue;
    const steps::Constant& constant = graph.job.region.constant(number);
    const auto* values = static_cast<const float*>(constant.data);
    constant.elements > 1 ? row->assign(values, values + product.filters)
                          : row->assign(product.filters, *values);
  }
  for (double& scale : affine.scale) scale *= x_scale;
  return affine;
}

ChannelOrder in_order(int channels, int width) {
  ChannelOrder order(width, kNone);
  std::iota(order.begin(), order.begin() + channels, 0);
  return order;
}

// Where padding is due anyway, whole sectors of 32 bytes cost little more.
int padded_width(int channels) {
  return round_up(channels, channels % 8 != 0 && channels > 32 ? 16 : 8);
}

bool can_write(DataType type, const Finish& finish, const Format& result, const Graph& graph) {
  if (finish.residual != kNone && (graph.format(finish.residual).type != type ||
                                   graph[finish.residual].is<steps::Constant>())) {
    return false;
  }
  if (!is_integer(type)) return result.type == type;
  if (finish.after || finish.float8_scale) return false;
  const bool ends_in_sum = finish.place == Residual::kAfter;
  if (result.type == DataType::kFloat32) return !ends_in_sum;
  // A narrower range takes the activation's place, as a clip.
  return result.type == type && !result.is_truth() &&
         (result.fills_type() || (finish.activation <= Activation::kClip && !ends_in_sum));
}

bool can_reorder_filters(const Graph& graph, const Layer* layer) {
  return layer && !layer->is_fused() && !layer->leaves_program && layer->finish.residual == kNone &&
         graph.product(layer->step).groups == 1;
}

Layers::Layers(const Graph& graph)
    : graph(graph), at(graph.size()), fates(graph.size(), kOwn), pads(graph.size(), kNone) {
  for (int step = 0; step < graph.size(); ++step) {
    if (graph[step].is<steps::Product>() && graph.is_needed(step) &&
        graph.shape(step).elements() > 0)
      at[step] = layer_of(graph, step);
  }
}

std::unique_ptr<Layer> Layers::absorb(Layer& layer, int step) {
  const std::vector<int> taken = at[step] ? at[step]->steps : std::vector{step};
  layer.steps.insert(layer.steps.end(), taken.begin(), taken.end());
  fates[step] = kAbsorbed;
  return std::move(at[step]);
}

void Layers::extend(int from, int to) {
  at[to] = std::move(at[from]);
  at[to]->steps.push_back(to);
  fates[from] = kAbsorbed;
}

}  // namespace convpack::plan

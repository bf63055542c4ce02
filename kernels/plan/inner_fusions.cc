// The fusions that keep a wide tensor on the chip, or spare a second read of it.
#include "kernels/families/hidden/hidden.h"
#include "kernels/plan/choice/cost.h"
#include "kernels/plan/fusing.h"

namespace convpack::plan {
namespace {

using steps::Product;

bool is_tiled_depthwise(const Graph& graph, const Layer& layer) {
  const Product& product = graph.product(layer.step);
  const auto [h, w] = window_of(graph, layer);
  return is_image_conv(graph, layer) && is_depthwise(product.channels, product.groups) &&
         product.filters == product.channels && h.size == w.size && (w.size == 3 || w.size == 5) &&
         h.stride == w.stride && w.stride <= 2 && !product.window.is_dilated();
}

// The steps from an image back to a product, if they only make its rows the image's pixels.
std::vector<int> views_of_rows(const Graph& graph, int image) {
  constexpr size_t kMostViews = 4;
  std::vector<int> views;
  int rows = image;
  while ((bare<steps::Reshape>(graph, rows) || bare<steps::Transpose>(graph, rows)) &&
         views.size() < kMostViews) {
    views.push_back(rows), rows = graph[rows].x;
  }
  const Shape &from = graph.shape(rows), &to = graph.shape(image);
  if (!graph[rows].is<Product>() || graph.product(rows).is_conv() || from[from.rank - 1] != to[1])
    return {};
  std::optional<View> view = View::of(Tensor::contiguous(nullptr, from), {});
  for (auto step = views.rbegin(); view && step != views.rend(); ++step) {
    const auto* transpose = graph[*step].as<steps::Transpose>();
    view = transpose ? view->transposed(transpose->order) : view->reshaped(graph.shape(*step));
  }
  return view && view->has_elements_of(View::dense(nullptr, {}, to, 1, to[1])) ? views
                                                                               : std::vector<int>{};
}

// Whether the cost model can take the layer and its neighbours whole.
bool is_one_piece(const Graph& graph, const Layer& depthwise) {
  const Shape &x = graph.shape(depthwise.x), &y = graph.shape(depthwise.step);
  const int64_t elements = std::max(x.elements(), y.elements());
  return elements / x[1] * DepthwiseBlock::kMaxExpandedChannels <= kMaxElements &&
         elements <= kMaxElements / 2;
}

// This and the next two are for the cost model, and have no addresses.
Image images_like(const Shape& shape, int64_t channels) {
  const int c = padded_width(channels), h = shape[2], w = shape[3];
  return {nullptr, int(shape[0]), c, h, w, h * w * c, 1, w * c, c};
}

Convolution pointwise_problem(const Graph& graph, const Layer& layer, const Shape& pixels) {
  const Product& product = graph.product(layer.step);
  const Image x = images_like(pixels, product.channels);
  Convolution conv{layer.type, x, nullptr, x.c, {}, 1};
  conv.epilogue.y = images_like(pixels, product.filters);
  conv.epilogue.activation = layer.finish.compiled();
  return conv;
}

Convolution depthwise_problem(const Graph& graph, const Layer& layer) {
  const Shape& x = graph.shape(layer.x);
  const SlidingWindow& window = graph.product(layer.step).window;
  Convolution conv{layer.type, images_like(x, x[1])};
  conv.window = {window.bound(1, x[2]), window.bound(2, x[3])}, conv.groups = conv.x.c;
  conv.epilogue.y = images_like(graph.shape(layer.step), x[1]);
  conv.epilogue.activation = layer.finish.compiled();
  return conv;
}

// Of one launch for the depthwise layer and whichever of the two others is not null.
double block_cost(const Graph& graph, const Layer* expansion, const Layer& depthwise,
                  const Layer* projection) {
  Convolution conv = depthwise_problem(graph, depthwise);
  DepthwiseBlock block;  // Any address tells the estimates that a layer is there.
  if (expansion) {
    conv.x = pointwise_problem(graph, *expansion, graph.shape(depthwise.x)).x;
    block.expansion = {expansion, nullptr, expansion->finish.compiled()};
  }
  if (projection) {
    block.depthwise.activation = conv.epilogue.activation, block.projection = projection;
    conv.epilogue = pointwise_problem(graph, *projection, graph.shape(depthwise.step)).epilogue;
  }
  const Variation variation = block;
  if (expansion || projection) conv.variation = &variation;
  return least_cost(conv, graph.job.queue);
}

// A deep product that fills the GPU can gain more from a GEMM of its own than it saves in traffic.
bool gains_by_expanding(const Graph& graph, const Layer& expansion, const Layer& depthwise) {
  constexpr int kDeep = 64, kLarge = 2'000'000;
  constexpr double kDoubt = 0.9;  // Estimates for different problems compare only roughly.
  const Shape& x = graph.shape(depthwise.x);
  if (graph.product(expansion.step).channels < kDeep || x.elements() <= kLarge) return true;
  return is_one_piece(graph, depthwise) &&
         block_cost(graph, &expansion, depthwise, nullptr) <
             kDoubt * (least_cost(pointwise_problem(graph, expansion, x), graph.job.queue) +
                       block_cost(graph, nullptr, depthwise, nullptr));
}

// A projection gathers all channels of a tile. With many of those and few tiles, that leaves most
// multiprocessors idle, and can cost more than a launch.
bool gains_by_projecting(const Graph& graph, const Layer* expansion, const Layer& depthwise,
                         const Layer& projection) {
  constexpr int kManyChannels = 128, kFewPixelsOfEach = 128;
  const cuda::Queue& queue = graph.job.queue;
  const Shape& y = graph.shape(depthwise.step);
  if (y[1] < kManyChannels || !is_one_piece(graph, depthwise) ||
      y.elements() / y[1] > kFewPixelsOfEach * queue.device.multiprocessors) {
    return true;
  }
  return block_cost(graph, expansion, depthwise, &projection) <
         block_cost(graph, expansion, depthwise, nullptr) +
             least_cost(pointwise_problem(graph, projection, y), queue);
}

// The layer before it, if that is worth joining.
const Layer* expansion_of(const Layers& layers, const Layer& depthwise) {
  const Graph& graph = layers.graph;
  const std::vector<int> views = views_of_rows(graph, depthwise.x);
  const Layer* layer =
      inner_layer(layers, depthwise, views.empty() ? depthwise.x : graph[views.back()].x);
  const bool joins = layer && (!views.empty() || is_pointwise(graph, *layer)) &&
                     graph.product(layer->step).channels <= DepthwiseBlock::kMaxExpandedChannels &&
                     gains_by_expanding(graph, *layer, depthwise);
  return joins ? layer : nullptr;
}

void take_expansion(Layers& layers, Layer& last) {
  for (int view : views_of_rows(layers.graph, last.x))
    layers.absorb(last, view), last.x = layers.graph[view].x;
  last.expansion = layers.absorb(last, last.x);
  last.x = last.expansion->x;
}

// [1x1] -> depthwise -> 1x1
void projected_depthwise(Layers& layers, int step, bool expands) {
  const Graph& graph = layers.graph;
  Layer* last = simple(layers.at[step].get());
  if (!last || !is_pointwise(graph, *last) ||
      graph.product(last->step).filters > DepthwiseBlock::kMaxProjectedFilters) {
    return;
  }
  const Layer* middle = inner_layer(layers, *last, last->x);
  if (!middle || !is_tiled_depthwise(graph, *middle)) return;
  const Layer* first = expansion_of(layers, *middle);
  if (expands != (first != nullptr) || !gains_by_projecting(graph, first, *middle, *last)) return;
  last->depthwise = layers.absorb(*last, last->x);
  last->x = last->depthwise->x;
  if (expands) take_expansion(layers, *last);
}

}  // namespace

void inverted_residual(Layers& layers, int step) { projected_depthwise(layers, step, true); }
void separable(Layers& layers, int step) { projected_depthwise(layers, step, false); }

// 1x1 or product -> depthwise
void expanded_depthwise(Layers& layers, int step) {
  Layer* last = simple(layers.at[step].get());
  if (last && is_tiled_depthwise(layers.graph, *last) && expansion_of(layers, *last))
    take_expansion(layers, *last);
}

// depthwise -> global average, and any other readers
void means_in_depthwise(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* layer = graph.is_global_average(step) ? layers.at[graph[step].x].get() : nullptr;
  if (layer && !layer->leaves_program && is_tiled_depthwise(graph, *layer))
    layer->is_averaged = true;
}

// 1x1 -> 1x1, or product -> product, with few channels at both ends and many between
void narrow_mlp(Layers& layers, int step) {
  // With fewer, loading all weights into each multiprocessor costs more than the hidden tensor.
  constexpr int kLeastPixelsOfEach = 128;
  const Graph& graph = layers.graph;
  const cuda::Device& device = graph.job.queue.device;
  Layer* last = simple(layers.at[step].get());
  const Layer* first = last ? inner_layer(layers, *last, last->x) : nullptr;
  if (!first || !first->finish.compiled().is_common()) return;
  const Product &inner = graph.product(first->step), &outer = graph.product(last->step);
  const Shape& middle = graph.shape(last->x);
  const bool are_alike = outer.is_conv() ? is_pointwise(graph, *last) && is_pointwise(graph, *first)
                                         : !inner.is_conv();
  if (!are_alike || inner.filters <= std::max(inner.channels, outer.filters) ||
      middle.elements() > kMaxElements ||
      middle.elements() / inner.filters < kLeastPixelsOfEach * device.multiprocessors ||
      !cuda::HiddenLayout(padded_width(inner.channels), padded_width(inner.filters),
                          padded_width(outer.filters), device)
           .fits) {
    return;
  }
  last->hidden = layers.absorb(*last, last->x);
  last->x = last->hidden->x;
}

}  // namespace convpack::plan

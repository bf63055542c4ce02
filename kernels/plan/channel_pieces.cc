// Tensors whose channels lie in pieces, as those that are cut or concatenated along them.
#include "kernels/plan/layers.h"

namespace convpack::plan {
namespace {

// The channel count of each piece, by its first channel.
using Pieces = std::map<int64_t, int64_t>;

// Padding is work for a layer, so it has to stay a small part of that.
std::optional<Spacing> spacing_of(const Pieces& pieces, int64_t channels) {
  if (channels < 8 * int64_t(pieces.size()) || channels > kMaxAttribute / 2) return std::nullopt;
  Spacing spacing;
  int64_t end = 0;
  for (const auto& [first, count] : pieces) {
    if (first < std::exchange(end, first + count)) return std::nullopt;
    spacing.offsets[first] = spacing.order.size();
    for (int i = 0; i < padded_width(count); ++i)
      spacing.order.push_back(i < count ? first + i : kNone);
  }
  const bool is_cheap = int(spacing.order.size()) <= padded_width(channels) * 5 / 4 + 8;
  return is_cheap ? std::optional(std::move(spacing)) : std::nullopt;
}

void space_filters(Layers& layers, int step, const Pieces& pieces) {
  Layer& layer = *layers.at[step];
  if (auto spacing = spacing_of(pieces, layers.graph.product(layer.step).filters)) {
    layer.y_order = spacing->order;
    layers.spacings[step] = std::move(*spacing);
  }
}

// Whether a few views lead from the step to a kernel that needs its rows padded.
bool ends_in_rows(const Graph& graph, int step) {
  using namespace steps;
  constexpr int kMostViews = 8;
  for (int i = 0; i < kMostViews && graph[step].is<Reshape, Transpose, Slice>(); ++i)
    step = graph.readers(step)[0];
  return graph[step].is<steps::Attention, steps::Multiplication, Norm>();
}

// The layer of that product, which a fusion may have moved to a later step.
Layer* layer_of_product(const Layers& layers, int product) {
  int step = product;
  while (layers.fates[step] == Layers::kAbsorbed) step = layers.graph.readers(step)[0];
  Layer* layer = layers.at[step].get();
  return layer && layer->step == product ? layer : nullptr;
}

// The dense convolution at `reader`, if it can take the channels of `x` in any order.
Layer* reordering_reader(const Layers& layers, int reader, int x) {
  const Graph& graph = layers.graph;
  Layer* layer = graph[reader].is<steps::Product>() ? layer_of_product(layers, reader) : nullptr;
  if (!layer || layer->x != x || (layer->is_fused() && !layer->shortcut)) return nullptr;
  const std::vector<int> reads = graph[reader].reads();
  const steps::Product& product = graph.product(reader);
  const bool is_free =
      std::count(reads.begin(), reads.end(), x) == 1 && product.is_conv() && product.groups == 1;
  return is_free ? layer : nullptr;
}

Affine part_of(const Affine& whole, int64_t first, int64_t count) {
  Affine part;
  part.scale.assign(whole.scale.begin() + first, whole.scale.begin() + first + count);
  part.bias.assign(whole.bias.begin() + first, whole.bias.begin() + first + count);
  return part;
}

}  // namespace

View Spacing::piece(const View& whole, int axis, int64_t first, int64_t count) const {
  View view = *whole.sliced(axis, offsets.at(first), count);
  view.channels = count, view.spare = padded_width(count) - count;
  return view;
}

std::optional<std::pair<View, ChannelOrder>> unshuffled(const View& view, int axis) {
  auto axes = view.by_axis();
  if (!axes || (*axes)[axis].size() < 2) return std::nullopt;
  const Spans& spans = (*axes)[axis];
  const bool is_padded = std::count(spans.begin(), spans.end(), Span{view.channels, 1}) > 0;
  const int64_t count = view.shape[axis];
  const int64_t width = is_padded ? count / view.channels * (view.channels + view.spare) : count;
  if (width > 2 * count) return std::nullopt;
  ChannelOrder order(width, kNone);
  for (int channel = 0; channel < count; ++channel) {
    int64_t at = 0, rest = channel;
    for (auto span = spans.rbegin(); span != spans.rend(); ++span)
      at += rest % span->size * span->stride, rest /= span->size;
    if (at < 0 || at >= width || order[at] != kNone) return std::nullopt;
    if (is_padded && at % (view.channels + view.spare) >= view.channels) return std::nullopt;
    order[at] = channel;
  }
  Shape shape = view.shape;
  shape[axis] = width, (*axes)[axis] = {{width, 1}};
  std::optional<View> result = view.with(shape, *axes);
  if (result && is_padded) result->spare = 0;
  return result ? std::optional(std::pair{*result, order}) : std::nullopt;
}

// convolutions -> concatenation -> norm and activation, which each of them takes its part of
void finish_before_concat(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const int source = source_of_map(graph, step);
  const auto* concat = source != kNone ? graph[source].as<steps::Concat>() : nullptr;
  if (!concat || concat->axis != 1 || graph.sole_reader(source) == kNone ||
      layers.fates[step] != Layers::kOwn || graph.format(step) != graph.format(source)) {
    return;
  }
  for (int part : concat->parts) {
    const Layer* layer = layers.before(part);
    if (!layer || is_integer(layer->type) || layer->leaves_program || layer->pool != kNone ||
        layer->squeeze || !layer->finish.is_affine() || !graph.product(layer->step).is_conv()) {
      return;
    }
  }
  const auto whole = match_finish(graph, step, source, 1, Affine(graph.shape(step)[1]));
  if (!whole || whole->residual != kNone) return;

  std::vector<Finish> finishes;
  int64_t first = 0;
  for (int part : concat->parts) {
    const int64_t count = graph.shape(part)[1];
    Finish& finish = finishes.emplace_back(layers.at[part]->finish);
    finish.before.append(part_of(whole->before, first, count));
    if (!finish.before.fits_floats()) return;
    finish.activation = whole->activation, finish.alpha = whole->alpha, finish.beta = whole->beta;
    if (whole->after) finish.after = part_of(*whole->after, first, count);
    finish.after_is_slopes = whole->after_is_slopes, finish.float8_scale = whole->float8_scale;
    first += count;
  }
  for (size_t i = 0; i < finishes.size(); ++i) {
    Layer& layer = *layers.at[concat->parts[i]];
    layer.finish = std::move(finishes[i]), layer.steps.push_back(step);
  }
  layers.fates[step] = Layers::kPassedThrough;
}

// dense layer -> slices of its channels. Filters of zeros after each give it whole runs.
void align_slices(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* layer = layers.at[step].get();
  if (!can_reorder_filters(graph, layer)) return;
  const int axis = graph.product(layer->step).is_conv() ? 1 : graph[step].rank - 1;
  Pieces pieces;
  bool are_aligned = true;
  for (int reader : graph.readers(step)) {
    const auto* slice = graph[reader].as<steps::Slice>();
    if (!slice || slice->axis != axis || slice->step != 1) return;
    const int64_t first = graph.job.shapes.first_of_slice(reader);
    const int64_t count = graph.shape(reader)[axis];
    if (pieces.emplace(first, count).first->second != count) return;
    are_aligned = are_aligned && first % 8 == 0 && count % 8 == 0;
  }
  if (!are_aligned) space_filters(layers, step, pieces);
}

// linear layer -> heads, such as of 30 channels, for an attention. Likewise.
void align_heads(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* layer = layers.at[step].get();
  const int heads = graph.sole_reader(step);
  if (!can_reorder_filters(graph, layer) || !layer->finish.is_affine() ||
      graph.product(layer->step).is_conv() || heads == kNone ||
      !graph[heads].is<steps::Reshape>() || graph[heads].rank == 0 || !ends_in_rows(graph, heads)) {
    return;
  }
  const int64_t filters = graph.product(layer->step).filters;
  const int64_t depth = graph.shape(heads)[graph[heads].rank - 1];
  if (depth % 8 == 0 || filters % depth != 0 || filters == depth) return;
  Pieces pieces;
  for (int64_t first = 0; first < filters; first += depth) pieces[first] = depth;
  space_filters(layers, step, pieces);
}

// concatenation -> dense convolutions. Each part is padded, and they have zero weights for that.
void align_concat(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const auto* concat = graph[step].as<steps::Concat>();
  if (!concat || concat->axis != 1) return;
  Pieces pieces;
  int64_t first = 0;
  bool are_aligned = true;
  for (int part : concat->parts) {
    const int64_t count = graph.shape(part)[1];
    if (count == 0) continue;
    are_aligned = are_aligned && first % 8 == 0;
    pieces[first] = count, first += count;
  }
  std::optional<Spacing> spacing = are_aligned ? std::nullopt : spacing_of(pieces, first);
  // Concatenations that share parts share their memory too, which needs one layout.
  const auto is_other = [&](int reader) {
    return reader != step && graph[reader].is<steps::Concat>();
  };
  const auto is_shared = [&](int part) {
    return std::any_of(graph.readers(part).begin(), graph.readers(part).end(), is_other);
  };
  if (!spacing || std::any_of(concat->parts.begin(), concat->parts.end(), is_shared)) return;
  std::vector<Layer*> readers;
  for (int reader : graph.readers(step)) {
    if (!readers.emplace_back(reordering_reader(layers, reader, step))) return;
  }
  for (Layer* reader : readers) reader->x_order = spacing->order;
  layers.spacings[step] = std::move(*spacing);
}

}  // namespace convpack::plan

// The steps around a network's first convolution, which the stem kernels take over.
#include "kernels/families/stem/stem.h"
#include "kernels/plan/fusing.h"

namespace convpack::plan {
namespace {

bool has_stem_kernel(const Graph& graph, const Layer& layer, std::optional<PoolAfter> pool,
                     int result) {
  const steps::Product& product = graph.product(layer.step);
  const Shape& y = graph.shape(result);
  if (!is_image_conv(graph, layer) || product.groups > 1 || layer.shift != kNone ||
      product.channels > cuda::StemLayout::kChannels) {
    return false;
  }
  const Variation ends = StemEnds{std::nullopt, pool};
  Convolution probe{layer.type};
  probe.window = window_of(graph, layer), probe.variation = &ends;
  probe.epilogue.y = {nullptr, 1, product.filters, int(y[2]), int(y[3])};
  probe.epilogue.activation = layer.finish.compiled();
  return !cuda::conv_candidates(probe, graph.job.queue).empty();
}

// Whether it multiplies bytes and stores them, with a finish that every kernel has.
bool keeps_to_bytes(const Graph& graph, const Layer& layer, int result) {
  return size_of(layer.type) == 1 && !layer.leaves_program &&
         graph.format(result).type == layer.type;
}

// fp32 picture -> rounding -> first convolution on bytes
void quantize_in_loads(Layers& layers, Layer& stem) {
  const Graph& graph = layers.graph;
  const int source = source_of_map(graph, stem.x);
  if (source == kNone || graph.sole_reader(stem.x) == kNone || !layers.is_free(stem.x) ||
      graph[stem.x].program.size() != 1 || graph[stem.x].program[0].op != Op::kCopy ||
      graph.format(source).type != DataType::kFloat32 || stem.operand.is_truth() ||
      !Quantizer::suits(stem.operand)) {
    return;
  }
  stem.conversion = Conversion{DataType::kFloat32, {}, {}, Quantizer(stem.operand)};
  layers.fates[stem.x] = Layers::kPassedThrough, stem.steps.push_back(stem.x);
}

// uint8 or fp32 picture -> [transposes, scales and biases] -> first convolution
void scale_in_loads(Layers& layers, Layer& stem) {
  const Graph& graph = layers.graph;
  const int channels = graph.product(stem.step).channels;
  Affine conversion(channels);
  std::vector<int> maps;
  int tensor = stem.x;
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
      (maps.empty() && format.type == stem.type)) {
    return;
  }
  Affine grid(channels);
  grid.scale.assign(channels, format.scale),
      grid.bias.assign(channels, -1.0 * format.zero * format.scale);
  grid.append(conversion);
  if (!grid.fits_floats()) return;
  stem.conversion = Conversion{format.type};
  std::copy(grid.scale.begin(), grid.scale.end(), stem.conversion->scale);
  std::copy(grid.bias.begin(), grid.bias.end(), stem.conversion->bias);
  for (int map : maps) layers.fates[map] = Layers::kPassedThrough, stem.steps.push_back(map);
}

}  // namespace

// first convolution -> max-pool
void stem_with_pool(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const int x = graph[step].x;
  const auto* pool = graph[step].as<steps::Pool>();
  Layer* stem = pool ? layers.before(x) : nullptr;
  if (!stem || stem->finish.residual != kNone || !graph[step].program.empty() ||
      pool->reduction != Reduction::kMax || pool->window.is_dilated()) {
    return;
  }
  const bool suits_type = is_integer(stem->type)
                              ? keeps_to_bytes(graph, *stem, x) && stem->finish.is_plain() &&
                                    graph.format(step) == graph.format(x)
                              : simple(stem) && graph.format(step).type == stem->type;
  const Window window{pool->window.declared(1), pool->window.declared(2)};
  const bool is_small = std::max({window.h.size, window.w.size, window.h.stride,
                                  window.w.stride}) <= PoolAfter::kMaxSize;
  if (!suits_type || !is_small || !has_stem_kernel(graph, *stem, PoolAfter{window}, step)) return;
  stem->pool = step;
  layers.extend(x, step);
}

void picture_in_loads(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  Layer* stem = layers.at[step].get();
  if (!stem || graph.job.shapes.of_core(stem->step) != graph.shape(stem->step) ||
      !(stem->pool != kNone || has_stem_kernel(graph, *stem, std::nullopt, step))) {
    return;
  }
  if (keeps_to_bytes(graph, *stem, step)) {
    quantize_in_loads(layers, *stem);
  } else if (is_half(stem->type) || (!is_integer(stem->type) && graph.job.queue.allow_tf32)) {
    scale_in_loads(layers, *stem);
  }
}

}  // namespace convpack::plan

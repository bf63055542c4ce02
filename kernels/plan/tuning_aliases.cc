#include "kernels/plan/tuning_aliases.h"

#include "kernels/plan/choice/tuning.h"

namespace convpack::plan {

std::vector<std::string> earlier_texts(const Graph& graph, const Layer& layer, Convolution conv,
                                       const std::optional<FlattenedVolume>& volume) {
  if (graph.job.queue.choice.tuning == nullptr) return {};
  const steps::Product& product = graph.product(layer.step);
  Variation variation = conv.variation ? *conv.variation : Variation{};
  if (volume) {
    const auto& [x, y, window, planes] = *volume;
    conv.x = x.narrow(), conv.window = window, variation = planes;
    conv.epilogue.y = conv.epilogue.residual = y.narrow().stacked().value();
  }
  if (conv.variation != nullptr || volume) conv.variation = &variation;
  if (auto* ends = std::get_if<StemEnds>(&variation)) ends->before.reset();
  if (const auto* concat = graph[layer.x].as<steps::Concat>(); concat && layer.norm) {
    auto& inputs = std::get<Join>(variation).inputs;
    inputs.resize(concat->parts.size());
    inputs[0].c = graph.shape(concat->parts[0])[1];
  }
  if (!layer.shortcut && (layer.shift == kNone || layer.x_order.empty()) && conv.x.c > 4)
    conv.x.c = graph.product(layer.first().step).channels;
  if (!layer.feeds_shift) conv.epilogue.y.c = product.filters;
  if (conv.groups > product.groups && !conv.has<DepthwiseBlock>()) conv.groups = product.groups;
  std::vector<std::string> texts;
  for (int layouts = 0; layouts < 4; ++layouts) {
    conv.x.stride_c = layouts % 2 == 0, conv.epilogue.y.stride_c = layouts < 2;
    texts.push_back(cuda::problem_text(conv, graph.job.queue));
  }
  return texts;
}

}  // namespace convpack::plan

// The steps that follow an integer layer's rounding, which its stores can take over.
#include <set>

#include "kernels/plan/layers.h"
#include "kernels/problem/quantizer.h"

namespace convpack::plan {
namespace {

using steps::Operand;

constexpr int kByteValues = 256;

// A tensor's value for each byte that the layer can store.
struct Column {
  float values[kByteValues];
};

// Maps whose results depend on nothing but the same element of one layer's result.
struct UnaryMaps {
  int source = kNone;
  std::set<int> maps;
};

bool is_scalar(const Graph& graph, int step) {
  const auto* constant = graph[step].as<steps::Constant>();
  return constant && constant->elements == 1 && !is_integer(graph.format(step).type);
}

std::optional<UnaryMaps> unary_maps(const Layers& layers, int last) {
  constexpr size_t kMostMaps = 16;
  const Graph& graph = layers.graph;
  UnaryMaps found;
  for (std::vector<int> open{last}; !open.empty();) {
    const int step = open.back();
    open.pop_back();
    if (is_scalar(graph, step) || step == found.source || found.maps.count(step)) continue;
    if (graph.shape(step) != graph.shape(last) || layers.fates[step] != Layers::kOwn)
      return std::nullopt;
    if (layers.at[step] && found.source == kNone) {
      found.source = step;
    } else if (!layers.at[step] && graph[step].is<steps::Map>() && found.maps.size() < kMostMaps) {
      found.maps.insert(step);
      for (int source : graph[step].reads()) open.push_back(source);
    } else {
      return std::nullopt;
    }
  }
  if (found.source == kNone || found.maps.empty()) return std::nullopt;
  const auto stays_inside = [&](int step) {
    const std::vector<int>& readers = graph.readers(step);
    return step == last || std::all_of(readers.begin(), readers.end(),
                                       [&](int reader) { return found.maps.count(reader); });
  };
  const bool is_closed =
      stays_inside(found.source) && std::all_of(found.maps.begin(), found.maps.end(), stays_inside);
  return is_closed ? std::optional(std::move(found)) : std::nullopt;
}

Column result_of(const Graph& graph, int map, const std::map<int, Column>& tensors) {
  std::vector<Column> results;
  const auto fetch = [&](const Operand& operand) {
    if (operand.kind == Operand::kResult) return results[operand.index - 1];
    const bool is_tensor = operand.kind == Operand::kTensor;
    if (is_tensor && !is_scalar(graph, operand.index)) return tensors.at(operand.index);
    Column column;
    std::fill_n(column.values, kByteValues,
                is_tensor ? (*graph[operand.index].as<steps::Constant>())[0] : operand.number);
    return column;
  };
  for (const steps::Instruction& instruction : graph[map].program) {
    Column operands[3] = {};
    std::transform(instruction.operands.begin(), instruction.operands.end(), operands, fetch);
    execute(instruction.op, operands[0].values, operands[1].values, operands[2].values);
    results.push_back(operands[0]);
  }
  return results.back();
}

// Each map's result goes through memory in its own format, as it would in a launch of its own.
void pass_through(Lookup& lookup, const Graph& graph, const UnaryMaps& chain) {
  Column memory;
  std::memcpy(memory.values, lookup.bytes.data(), kByteValues);
  const auto stored = [&](int step) { return Strided{memory.values, graph.format(step), 1}; };
  std::map<int, Column> tensors;
  stored(chain.source).load(tensors[chain.source].values, 0, kByteValues);
  for (int map : chain.maps) {
    Column& column = tensors[map] = result_of(graph, map, tensors);
    stored(map).store(column.values, 0, kByteValues);
    stored(map).load(column.values, 0, kByteValues);
  }
  std::memcpy(lookup.bytes.data(), memory.values, kByteValues);
}

Lookup unchanged(const Format& format) {
  Lookup lookup{format};
  for (int i = 0; i < kByteValues; ++i) lookup.bytes[i] = i + lowest_of(format.type);
  return lookup;
}

const steps::Instruction* sole_instruction(const Graph& graph, int step) {
  const bool is_short = graph[step].is<steps::Map>() && graph[step].program.size() == 1;
  return is_short ? &graph[step].program[0] : nullptr;
}

int channel_axis(const Graph& graph, const Layer& layer, int result) {
  return graph.product(layer.step).is_conv() ? 1 : graph[result].rank - 1;
}

}  // namespace

// integer layer -> rounding -> [add] -> [activation] -> rounding
// With no add, bytes are better served by byte_lookup.
void requantization(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  if (!graph[step].is<steps::Map>() || !is_integer(graph.format(step).type)) return;
  for (int source : graph[step].reads()) {
    Layer* layer = layers.before(source);
    if (!layer || layer->leaves_program || !is_integer(graph.format(source).type)) continue;
    const int axis = channel_axis(graph, *layer, source);
    const Affine identity(graph.shape(source)[axis]);
    std::optional<Finish> next = match_finish(graph, step, source, axis, identity);
    if (!next || next->before.scale != identity.scale || next->before.bias != identity.bias ||
        !can_write(layer->type, *next, graph.format(step), graph)) {
      continue;
    }
    Finish& finish = layer->finish;
    // A ReLU between two equal grids commutes with the first rounding.
    if (next->is_plain() && next->activation == Activation::kRelu &&
        finish.activation == Activation::kIdentity && graph.format(step) == graph.format(source)) {
      finish.activation = Activation::kRelu;
    } else if (finish.is_affine() && (next->residual != kNone || size_of(layer->type) > 1)) {
      next->before = std::move(finish.before), next->inner = graph.format(source);
      finish = std::move(*next);
    } else {
      continue;
    }
    return layers.extend(source, step);
  }
}

// 16-bit layer -> rounding -> sigmoid or hard sigmoid -> rounding -> times the first -> rounding
void rounded_gate(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const Format& result = graph.format(step);
  if (!is_integer(result.type) || size_of(result.type) == 1 || !result.fills_type()) return;
  const steps::Instruction* product = sole_instruction(graph, step);
  const std::optional<UnaryMaps> chain = product ? unary_maps(layers, step) : std::nullopt;
  if (!chain || product->op != Op::kMul || chain->maps.size() != 2) return;
  const int source = chain->source, gate = *chain->maps.begin();
  const std::vector<int> factors = graph[step].reads();
  Layer& layer = *layers.at[source];
  if (std::set(factors.begin(), factors.end()) != std::set{source, gate} || layer.leaves_program ||
      layer.type != result.type || !layer.finish.is_affine() || !sole_instruction(graph, gate) ||
      !is_integer(graph.format(source).type) || !is_integer(graph.format(gate).type) ||
      !Quantizer::suits(graph.format(gate)) || graph.format(gate).is_truth()) {
    return;
  }
  const int axis = channel_axis(graph, layer, source);
  const auto found = match_finish(graph, gate, source, axis, Affine(graph.shape(source)[axis]));
  const Activation::Kind kind = found ? found->activation : Activation::kIdentity;
  if (kind != Activation::kSigmoid && kind != Activation::kHardSigmoid) return;
  Finish& finish = layer.finish;
  finish.activation = kind == Activation::kSigmoid ? Activation::kSilu : Activation::kHardSwish;
  finish.alpha = found->alpha, finish.beta = found->beta;
  finish.inner = graph.format(source), finish.gate = graph.format(gate);
  layers.absorb(layer, gate);
  layers.extend(source, step);
}

// layer on bytes -> rounding -> any maps of that one value, with all their roundings
void byte_lookup(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const Format& result = graph.format(step);
  if (!graph[step].is<steps::Map>() || size_of(result.type) > 1) return;
  const std::optional<UnaryMaps> chain = unary_maps(layers, step);
  Layer* layer = chain ? layers.at[chain->source].get() : nullptr;
  if (!layer || layer->leaves_program || layer->type != result.type ||
      graph.format(chain->source).type != result.type) {
    return;
  }
  std::optional<Lookup>& lookup = layer->finish.lookup;
  if (!lookup) lookup = unchanged(graph.format(chain->source));
  pass_through(*lookup, graph, *chain);
  for (int map : chain->maps) {
    if (map != step) layers.absorb(*layer, map);
  }
  layers.extend(chain->source, step);
}

}  // namespace convpack::plan

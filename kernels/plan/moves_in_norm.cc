// A layer norm reads and writes whole rows, so it can move them as a windowed attention needs, and
// make the sum that it normalizes.
#include "kernels/plan/layers.h"
#include "kernels/problem/standardization.h"

namespace convpack::plan {
namespace {

using namespace steps;

constexpr size_t kLongestChain = 16;

bool moves(const Graph& graph, int step) {
  return graph[step].is<Reshape, Transpose, Roll>() && graph[step].program.empty() &&
         graph.format(step) == graph.format(graph[step].x);
}

View dense_view(const Shape& shape) { return View::of(Tensor::contiguous(nullptr, shape), {}); }

// From the innermost. Their units are elements.
struct Turn {
  Span span;
  int64_t shift;
};

std::vector<Turn> turns_of(const View& view) {
  std::vector<Turn> turns;
  for (auto span = view.spans.rbegin(); span != view.spans.rend(); ++span)
    turns.push_back({*span, 0});
  return turns;
}

std::vector<Turn> turns_of(const Roll& roll, const Shape& shape) {
  std::vector<Turn> turns;
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    const int64_t size = shape[axis];
    turns.push_back({{size, shape.elements(axis + 1)}, (roll.shifts[axis] % size + size) % size});
  }
  return turns;
}

// False if the move would break a row apart, or there is no room for it.
bool prepend(RowOrder& order, std::vector<Turn> turns, int64_t channels) {
  Turn& inner = turns.at(0);
  if (inner.span.stride != 1 || inner.span.size % channels != 0 || inner.shift != 0) return false;
  inner.span = {inner.span.size / channels, channels};
  std::vector<RowOrder::Digit> digits;
  for (const auto& [span, shift] : turns) {
    if (span.size == 1) continue;
    if (span.stride % channels != 0) return false;
    digits.push_back({Divisor(span.size), int(shift), int(span.stride / channels), false});
  }
  if (digits.empty() || (digits.size() == 1 && digits[0].turn == 0)) return true;
  digits.back().ends_move = true;
  digits.insert(digits.end(), order.digits, order.digits + order.count);
  if (digits.size() > RowOrder::kMostDigits) return false;
  order.count = std::copy(digits.begin(), digits.end(), order.digits) - order.digits;
  return true;
}

// Of steps that each read the one before.
std::optional<RowOrder> order_of(const Graph& graph, const std::vector<int>& chain,
                                 int64_t channels) {
  RowOrder order;
  View view = dense_view(graph.shape(graph[chain[0]].x));
  const auto settle = [&] {
    return prepend(order, turns_of(std::exchange(view, dense_view(view.shape))), channels);
  };
  for (int step : chain) {
    if (const auto* transpose = graph[step].as<Transpose>()) {
      if (!view.transposed(transpose->order) && !settle()) return std::nullopt;
      view = view.transposed(transpose->order).value();
    } else if (const auto* roll = graph[step].as<Roll>()) {
      if (!settle() || !prepend(order, turns_of(*roll, view.shape), channels)) return std::nullopt;
    } else {
      view = view.reshaped(graph.shape(step));
    }
  }
  return settle() ? std::optional(order) : std::nullopt;
}

bool has_rows_of(const Shape& shape, int64_t channels) {
  return shape.rank > 0 && shape[shape.rank - 1] == channels;
}

// The longest chain of moves that ends at x, starts from rows, and moves any. `chain` may hold
// steps that come after x.
void take_moves_before(const Layers& layers, MovingNorm& norm, std::vector<int> chain) {
  const Graph& graph = layers.graph;
  const int64_t channels = norm.finish.before.scale.size();
  for (int source = norm.x; chain.size() < kLongestChain; source = graph[source].x) {
    const auto order = !chain.empty() && has_rows_of(graph.shape(source), channels)
                           ? order_of(graph, chain, channels)
                           : std::nullopt;
    if (order && order->count > 0) norm.x = source, norm.order = *order, norm.moves = chain;
    if (!moves(graph, source) || graph.sole_reader(source) == kNone || !layers.is_free(source))
      return;
    chain.insert(chain.begin(), source);
  }
}

bool take_moves_after(const Layers& layers, MovingNorm& norm) {
  const Graph& graph = layers.graph;
  const int64_t channels = norm.finish.before.scale.size();
  std::vector<int> chain;
  for (int step = graph.sole_reader(norm.step);
       step != kNone && moves(graph, step) && layers.is_free(step) && chain.size() < kLongestChain;
       step = graph.sole_reader(step)) {
    chain.push_back(step);
    const auto order =
        has_rows_of(graph.shape(step), channels) ? order_of(graph, chain, channels) : std::nullopt;
    if (order && order->count > 0) norm.result = step, norm.order = *order, norm.moves = chain;
  }
  return norm.result != norm.step;
}

// A map that only adds two tensors of its own shape, or a roll that adds one.
bool take_sum(const Layers& layers, MovingNorm& norm) {
  const Graph& graph = layers.graph;
  int sum = norm.x;
  for (size_t i = 0; i < kLongestChain && graph[sum].is<Reshape>() && layers.is_free(sum); ++i)
    sum = graph[sum].x;
  const Step& own = graph[sum];
  if (!own.is<Map, Roll>() || own.program.size() != 1 || own.program[0].op != Op::kAdd ||
      !layers.is_free(sum) || graph.format(sum) != graph.format(norm.step) ||
      !has_rows_of(graph.shape(sum), norm.finish.before.scale.size())) {
    return false;
  }
  std::vector<int> terms;
  if (own.is<Roll>()) terms.push_back(own.x);
  for (const Operand& operand : {own.program[0].operands[0], own.program[0].operands[1]}) {
    if (operand.kind == Operand::kNumber) return false;
    if (operand.kind == Operand::kTensor) terms.push_back(operand.index);
  }
  const auto is_alike = [&](int term) {
    return graph.shape(term) == graph.shape(sum) && graph.format(term) == graph.format(sum);
  };
  const bool adds_to_core = own.program[0].operands[0].kind != own.program[0].operands[1].kind;
  if (terms.size() != 2 || own.is<Roll>() != adds_to_core ||
      !std::all_of(terms.begin(), terms.end(), is_alike)) {
    return false;
  }
  MovingNorm found = norm;
  for (int first = 0; first < (own.is<Roll>() ? 1 : 2) && found.moves.empty(); ++first) {
    found.sum = sum, found.x = terms[first], found.addend = terms[1 - first];
    take_moves_before(layers, found, own.is<Roll>() ? std::vector{sum} : std::vector<int>{});
  }
  if (own.is<Roll>() && found.moves.empty()) return false;
  if (own.is<Roll>()) found.moves.pop_back();
  norm = found;
  return true;
}

}  // namespace

// [moves] -> [sum] -> layer norm, or layer norm -> moves
void moves_in_norm(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const auto* own = graph[step].as<Norm>();
  const Shape& shape = graph.shape(step);
  const int last = shape.rank - 1;
  if (!own || own->groups > 0 || own->axes != std::vector{last} || layers.pads[step] != kNone ||
      shape != graph.shape(graph[step].x) || shape[last] % Standardization::kWidth != 0 ||
      shape[last] > Standardization::kMostRowChannels || shape.elements() > kMaxElements / 2 ||
      is_integer(graph.format(step).type) || is_integer(graph.format(graph[step].x).type)) {
    return;
  }
  const auto finish = match_finish(graph, step, kNone, last, Affine(shape[last]));
  if (!finish || !can_write(graph.format(step).type, *finish, graph.format(step), graph)) return;
  MovingNorm norm{step, graph[step].x, step, *finish};
  // A residual has the norm's own order of rows, and may come later than the sum.
  if (finish->residual != kNone || !(take_moves_after(layers, norm) || take_sum(layers, norm)))
    take_moves_before(layers, norm, {});
  if (norm.moves.empty() && norm.sum == kNone) return;

  const int launch = norm.sum != kNone ? norm.sum : norm.result;
  for (int other : norm.moves) layers.fates[other] = Layers::kAbsorbed;
  layers.fates[step] = Layers::kAbsorbed, layers.fates[launch] = Layers::kOwn;
  layers.moving_norms.emplace(launch, std::move(norm));
}

}  // namespace convpack::plan

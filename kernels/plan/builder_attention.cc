// Products of two activations, and attention.
#include "kernels/plan/builder.h"

namespace convpack::plan {
namespace {

int64_t rows_of(const Shape& shape) { return shape[shape.rank - 2]; }
int64_t columns_of(const Shape& shape) { return shape[shape.rank - 1]; }

Stack stack_of(const Shape& shape) {
  Stack stack;
  for (int axis = 0; axis < shape.rank - 2; ++axis) {
    const int size = shape[shape.rank - 3 - axis];
    stack.sizes[axis] = Divisor(size), stack.count *= size;
  }
  return stack;
}

// The view is plain, so its axes of one element have no stride, and broadcast.
Matrices matrices_of(const View& view) {
  const Tensor tensor = *view.plain();
  const auto stride = [&](int from_last) {
    return from_last < view.shape.rank ? tensor.strides[view.shape.rank - 1 - from_last] : 0;
  };
  require(std::max(std::abs(stride(0)), std::abs(stride(1))) <= kMaxElements,
          "the rows of a matrix lie more than ", kMaxElements, " elements apart");
  Matrices matrices{view.data, int(stride(1)), int(stride(0))};
  for (int axis = 0; axis < kStackRank; ++axis) matrices.strides[axis] = stride(2 + axis);
  return matrices;
}

std::vector<int> swapping_last_two(int rank) {
  std::vector<int> order = in_order(rank, rank);
  std::swap(order[rank - 2], order[rank - 1]);
  return order;
}

// The leading axes and the rows in the order in which `like` has them in memory.
std::vector<int> memory_order(const View& like) {
  const Tensor tensor = *like.plain();
  std::vector<int> order = in_order(like.shape.rank, like.shape.rank);
  const auto distance = [&](int axis) {
    return tensor.strides[axis] ? tensor.strides[axis] : INT64_MAX;
  };
  std::stable_sort(order.begin(), order.end() - 1,
                   [&](int a, int b) { return distance(a) > distance(b); });
  return order;
}

// The number by which the program multiplies its core's result, if that is all that it does.
std::optional<float> sole_factor(const std::vector<steps::Instruction>& program) {
  using steps::Operand;
  if (program.size() != 1 || (program[0].op != Op::kMul && program[0].op != Op::kDiv))
    return std::nullopt;
  Operand a = program[0].operands[0], b = program[0].operands[1];
  if (program[0].op == Op::kMul && a.kind == Operand::kNumber) std::swap(a, b);
  const float factor = program[0].op == Op::kMul ? b.number : 1 / b.number;
  const bool fits = a.kind == Operand::kResult && b.kind == Operand::kNumber;
  return fits && std::isnormal(factor) ? std::optional(factor) : std::nullopt;
}

}  // namespace

View Builder::with_rows(const View& view, const Format& format) {
  const int last = view.shape.rank - 1;
  const int64_t width = round_up<int64_t>(view.shape[last], 8);
  const bool serves = view.is_empty() || (view.format == format && has_runs(view, last, width));
  return serves ? view : arranged(view, last, format, width);
}

// Heads that were cut from the channels of tokens thus go back together without a copy.
View Builder::room_like(int step, const View& like, const Format& format, bool is_result) {
  const Shape shape = graph_.job.shapes.of_core(step);
  const int last = shape.rank - 1;
  const int64_t width = round_up<int64_t>(shape[last], 8);
  if (is_result) {
    const std::optional<View> home = placement_.home(step, last);
    if (home && is_written_by(*home, last, width)) return *home;
  }
  const std::vector<int> own =
      like.shape.rank == shape.rank ? memory_order(like) : in_order(shape.rank, shape.rank);
  const bool keeps_rank = shape.rank == graph_[step].rank;
  const auto wanted = keeps_rank ? placement_.order_for_readers(step, last) : std::nullopt;
  return placement_.fresh(format, shape, wanted.value_or(own), width);
}

View Builder::build_multiplication(int step) {
  const Format format = graph_.format(graph_[step].x), result = graph_.format(step);
  const Format stored = result == format ? format : Format{};
  const std::optional<float> factor =
      stored == result ? sole_factor(graph_[step].program) : std::nullopt;
  const bool is_result = stored == result && (factor || graph_[step].program.empty());
  const View a = with_rows(view_of(graph_[step].x), format);
  const View y = room_like(step, a, stored, is_result);
  const View& right = view_of(graph_[step].as<steps::Multiplication>()->y);
  const View b = with_rows(transposed(right, swapping_last_two(right.shape.rank)), format);
  add(Multiplication{format.type, y.format.type, stack_of(y.shape), matrices_of(a), matrices_of(b),
                     matrices_of(y), int(rows_of(y.shape)), int(columns_of(y.shape)),
                     int(columns_of(a.shape)), factor.value_or(1)});
  return is_result ? y : build_program(step, y);
}

// With rows of `keys` elements, in the operands' type or in fp32.
View Builder::bias_of(int tensor, const Format& operands, int64_t keys) {
  Shape shape = graph_.shape(tensor);
  if (shape.rank == 0) shape = {1};
  const Format format = graph_.format(tensor) == operands ? operands : Format{};
  const int last = shape.rank - 1;
  if (graph_[tensor].is<steps::Constant>() && shape[last] == keys &&
      format == graph_.format(tensor)) {
    return constant_rows(tensor, format, round_up<int64_t>(keys, 8));
  }
  shape[last] = keys;
  return with_rows(expanded(view_of(tensor), shape), format);
}

// In fp32, with their scale and any bias. `shape` is that of the attention's result.
View Builder::scores_of(const Attention& a, Shape shape, const std::optional<View>& bias) {
  using Operand = Program::Operand;
  const int last = shape.rank - 1;
  shape[last] = a.keys;
  const auto room = [&] { return placement_.fresh(Format{}, shape, last, round_up(a.keys, 8)); };
  const View products = room();
  add(Multiplication{a.type, DataType::kFloat32, a.stack, a.q, a.k, matrices_of(products),
                     a.queries, a.keys, a.depth, a.scale});
  if (!bias) return products;
  const View scores = room();
  Program sum{1};
  sum.instructions[0] = {Op::kAdd, false, {{Operand::kTensor}, {Operand::kTensor, 1}}};
  map(sum, scores, {products, *bias});
  return scores;
}

View Builder::build_attention(int step) {
  const steps::Attention& own = *graph_[step].as<steps::Attention>();
  const Format format = graph_.format(graph_[step].x);
  const View q = with_rows(view_of(graph_[step].x), format), k = with_rows(view_of(own.k), format);
  const bool is_result = graph_[step].program.empty() && format == graph_.format(step);
  const View y = room_like(step, q, format, is_result);
  const Shape& shape = y.shape;
  if (rows_of(k.shape) == 0) {
    map(copying({Program::Operand::kNumber}), y, {});
    return is_result ? y : build_program(step, y);
  }
  Attention a{format.type, stack_of(shape), matrices_of(q), matrices_of(k)};
  a.v = matrices_of(with_rows(view_of(own.v), format)), a.y = matrices_of(y);
  a.queries = rows_of(shape), a.keys = rows_of(k.shape);
  a.depth = columns_of(q.shape), a.columns = columns_of(shape);
  a.scale = own.scale, a.fill = own.fill;
  a.is_causal = own.is_causal, a.turns_nan_to_zero = own.turns_nan_to_zero;
  std::optional<View> bias;
  if (own.bias != kNone) bias = bias_of(own.bias, format, a.keys);
  // In attention across channels, each block of columns would compute all scores again.
  constexpr int kDeep = 512;
  if (std::min(a.depth, a.columns) >= kDeep && 2 * a.keys <= a.depth)
    bias = scores_of(a, shape, bias), a.depth = 0;
  if (bias) a.bias = matrices_of(*bias), a.bias_type = bias->format.type;
  if (own.mask != kNone) {
    View mask = plain(view_of(own.mask));
    if (std::abs(1.0 * matrices_of(mask).column_stride) * a.keys > kMaxElements)
      mask = dense_copy(mask);
    a.mask = matrices_of(mask);
  }
  add(a);
  return is_result ? y : build_program(step, y);
}

}  // namespace convpack::plan

// Reductions and softmaxes. A few kinds have faster kernels than the general one.
#include "kernels/plan/builder.h"

namespace convpack::plan {
namespace {

const Format kFloats;

// The axis of the channels, if the reduction is a global pool of images that have runs.
std::optional<int> pooled_channels(const steps::Reduce& reduce, const View& x) {
  const int rank = x.shape.rank, axis = has(reduce.axes, 1) ? rank - 1 : 1;
  const bool is_pool = (reduce.reducer == Reducer::kMean || reduce.reducer == Reducer::kMax) &&
                       rank >= 3 && rank <= 5 && int(reduce.axes.size()) == rank - 2 &&
                       !has(reduce.axes, 0) && !has(reduce.axes, axis);
  if (!is_pool || x.shape[axis] > kMaxAttribute || x.shape.elements(1) > kMaxElements / 64 ||
      !has_runs(x, axis, padded_width(x.shape[axis])) || x.sliced(axis, 0, 1)->spans.size() > 1) {
    return std::nullopt;
  }
  // Along the last axis, a short row or a lone channel is more likely no image at all.
  constexpr int64_t kLeastPixels = 16;
  const int64_t pixels = x.shape.elements(1) / x.shape[axis];
  return axis == 1 || (x.shape[axis] >= 8 && pixels >= kLeastPixels) ? std::optional(axis)
                                                                     : std::nullopt;
}

// The slices of x, if a program can take them all. It reads them in runs, as across the branches of
// a split attention, where the general kernel would read single elements.
std::vector<View> few_slices(const steps::Reduce& reduce, const View& x) {
  const auto is_long = [&](int axis) { return x.shape[axis] > 1; };
  const auto found = std::find_if(reduce.axes.begin(), reduce.axes.end(), is_long);
  if (reduce.reducer > Reducer::kMin || found == reduce.axes.end() ||
      std::any_of(found + 1, reduce.axes.end(), is_long) || *found == x.inner_axis() ||
      x.shape[*found] > Program::kMaxTensors) {
    return {};
  }
  std::vector<View> slices;
  for (int index = 0; index < x.shape[*found]; ++index)
    slices.push_back(*x.sliced(*found, index, 1));
  return slices;
}

Program combining(Reducer reducer, int count) {
  using Operand = Program::Operand;
  const Op op = reducer == Reducer::kMax   ? Op::kMax
                : reducer == Reducer::kMin ? Op::kMin
                                           : Op::kAdd;
  Program program;
  const auto append = [&](Op own, Operand other) {
    const Operand last = program.length == 0
                             ? Operand{Operand::kTensor}
                             : Operand{Operand::kResult, uint8_t(program.length - 1)};
    program.instructions[program.length++] = {own, false, {last, other}};
  };
  for (int index = 1; index < count; ++index) append(op, {Operand::kTensor, uint8_t(index)});
  if (reducer == Reducer::kMean) append(Op::kDiv, {Operand::kNumber, 0, float(count)});
  return program;
}

// Then its operand may be rounded to 16 bits. A logarithm, say, would need the smallest weights.
bool is_linear(const std::vector<steps::Instruction>& program) {
  return std::all_of(program.begin(), program.end(), [](const steps::Instruction& instruction) {
    return instruction.op == Op::kAdd || instruction.op == Op::kMul ||
           instruction.op == Op::kAffine;
  });
}

}  // namespace

// The smallest images that have the means of that step's.
const View& Builder::to_average(int step) {
  const auto found = partial_means_.find(step);
  return found != partial_means_.end() ? found->second : view_of(step);
}

View Builder::build_reduce(int step) {
  const steps::Reduce& reduce = *graph_[step].as<steps::Reduce>();
  const auto& [reducer, axes] = reduce;
  const bool is_alone = graph_[step].program.empty();
  const Format format = is_alone ? graph_.format(step) : kFloats;
  const int source = graph_[step].x;
  View x = plain(graph_.is_global_average(step) ? to_average(source) : view_of(source));
  if (x.is_empty()) {
    const float nothing[] = {NAN, 0, -INFINITY, INFINITY, 0};
    return build_core(step, format, 0, 0, [&](const View& y) {
      map(copying({Program::Operand::kNumber, 0, nothing[int(reducer)]}), y, {});
    });
  }

  if (const std::optional<int> axis = pooled_channels(reduce, x)) {
    const int width = padded_width(x.shape[*axis]);
    const ImageBatch from = merged(images_of(x, *axis, width), kD, kH);
    const Pooling whole{{},
                        {},
                        {},
                        {{int(from.sizes[kH])}, {int(from.sizes[kW])}},
                        reducer == Reducer::kMax ? Reduction::kMax : Reduction::kAverage};
    return build_core(step, pooled_format(step, x.format), *axis, width, [&](const View& y) {
      pool(whole, from, x.format, images_of(y, *axis, width), y.format);
    });
  }
  if (const std::vector<View> slices = few_slices(reduce, x); !slices.empty()) {
    return build_core(step, format, x.inner_axis(), 0,
                      [&](const View& y) { map(combining(reducer, slices.size()), y, slices); });
  }

  const int rank = x.shape.rank;
  const auto launch = [&](const View& y) {
    std::vector<Reducing> found = reducings(reducer, axes, x, y);
    if (!found.empty()) {
      for (Reducing& reducing : found) add(reducing);
      return;
    }
    // With the reduced axes last and dense, they are one.
    std::vector<int> order, last;
    for (int axis = 0; axis < rank; ++axis) {
      if (!has(axes, axis)) order.push_back(axis);
    }
    for (int axis : axes) last.push_back(order.size()), order.push_back(axis);
    const View from = dense_copy(*x.transposed(order)), to = *y.transposed(order);
    const View result = placement_.fresh(y.format, to.shape, rank - 1, to.shape[rank - 1]);
    for (Reducing& reducing : reducings(reducer, last, from, result)) add(reducing);
    copy(result, to);
  };
  const int inner = x.inner_axis();
  if (reducer < Reducer::kSoftmax)
    return build_core(step, format, inner, 0, [&](const View& y) { unpadded(y, launch); });

  const bool has_rows =
      axes == std::vector{inner} && x.shape[inner] > 1 && x.plain()->strides[inner] == 1;
  const int64_t width = has_rows && !is_alone ? x.width(inner) : 0;
  const bool keeps_type = !is_integer(x.format.type) && x.format == graph_.format(step) &&
                          reducer == Reducer::kSoftmax && is_linear(graph_[step].program);
  return build_core(step, keeps_type ? x.format : format, inner, width, [&](const View& y) {
    const bool writes_padding = has_rows && y.width(inner) > y.shape[inner];
    writes_padding ? launch(y) : unpadded(y, launch);
  });
}

}  // namespace convpack::plan

#include "kernels/plan/finish.h"

namespace convpack::plan {
namespace {

using steps::Instruction;
using steps::Operand;

class Matcher {
 public:
  Matcher(const Graph& graph, int step, int axis, Affine start)
      : graph_(graph), shape_(graph.shape(step)), axis_(axis), finish_{std::move(start)} {}

  // `head` is the operand that stands for the value so far.
  bool take(const Instruction& instruction, Operand head) {
    const auto is_head = [&](const Operand& other) {
      return other.kind == head.kind && other.index == head.index;
    };
    std::vector<Operand> others = instruction.operands;
    const auto found = std::find_if(others.begin(), others.end(), is_head);
    if (found == others.end() || finish_.float8_scale) return false;
    const int position = found - others.begin();
    others.erase(found);
    if (std::any_of(others.begin(), others.end(), is_head))
      return instruction.op == Op::kMul && take_square();
    return take_affine(instruction.op, position, others) ||
           (instruction.op == Op::kAdd && take_residual(others[0])) ||
           (position == 0 && take_activation(instruction.op, others));
  }

  std::optional<Finish> result() {
    const bool fits =
        finish_.before.fits_floats() && (!finish_.after || finish_.after->fits_floats());
    return fits ? std::optional(std::move(finish_)) : std::nullopt;
  }

 private:
  Row row_of(const Operand& operand) const { return channel_row(graph_, operand, shape_, axis_); }

  bool take_affine(Op op, int position, const std::vector<Operand>& others) {
    if (op == Op::kCopy) return true;
    if (op != Op::kNeg && (op < Op::kAdd || op > Op::kAffine)) return false;
    const Row first = others.empty() ? Row(shape_[axis_], -1) : row_of(others[0]);
    const Row last = others.size() == 2 ? row_of(others[1]) : first;
    if (first.empty() || last.empty() || (op == Op::kDiv && position == 1) || position == 2)
      return false;
    Affine affine(first.size());
    for (size_t i = 0; i < first.size(); ++i) {
      if (op == Op::kAdd || op == Op::kAffine) affine.bias[i] = last[i];
      if (op == Op::kSub) affine.bias[i] = position == 0 ? -first[i] : first[i];
      if (op == Op::kSub && position == 1) affine.scale[i] = -1;
      if (op == Op::kMul || op == Op::kAffine || op == Op::kNeg) affine.scale[i] = first[i];
      if (op == Op::kDiv) affine.scale[i] = 1 / first[i];
    }
    if (finish_.place == Residual::kAfter || finish_.after_is_slopes) return false;
    if (!finish_.is_affine() && !finish_.after) finish_.after.emplace(first.size());
    (finish_.after ? *finish_.after : finish_.before).append(affine);
    return true;
  }

  bool take_residual(const Operand& operand) {
    if (operand.kind != Operand::kTensor || finish_.residual != kNone) return false;
    finish_.place = finish_.is_affine() ? Residual::kBefore : Residual::kAfter;
    finish_.residual = operand.index;
    return true;
  }

  bool take_square() {
    if (finish_.activation != Activation::kRelu || finish_.after ||
        finish_.place == Residual::kAfter) {
      return false;
    }
    finish_.activation = Activation::kSquaredRelu;
    return true;
  }

  bool take_activation(Op op, const std::vector<Operand>& others) {
    if (finish_.after || finish_.place == Residual::kAfter) return false;
    const auto is_number = [](const Operand& operand) { return operand.kind == Operand::kNumber; };
    if (op == Op::kFloat8 && is_number(others[0]) && is_compiled_scale(others[0].number)) {
      finish_.float8_scale = others[0].number;
      return true;
    }
    if (activation_of(op) && finish_.activation == Activation::kIdentity &&
        std::all_of(others.begin(), others.end(), is_number)) {
      finish_.activation = *activation_of(op);
      if (others.size() > 0) finish_.alpha = others[0].number;
      if (others.size() > 1) finish_.beta = others[1].number;
      return true;
    }
    const Row slopes = op == Op::kLeakyRelu ? row_of(others[0]) : Row{};
    if (slopes.empty()) return false;
    finish_.after.emplace(slopes.size()).scale = slopes;
    return finish_.after_is_slopes = true;
  }

  const Graph& graph_;
  const Shape& shape_;
  int axis_;
  Finish finish_;
};

}  // namespace

Row channel_row(const Graph& graph, const Operand& operand, const Shape& shape, int axis) {
  const int channels = shape[axis];
  if (operand.kind == Operand::kNumber) return Row(channels, operand.number);
  const auto* constant =
      operand.kind == Operand::kTensor ? graph[operand.index].as<steps::Constant>() : nullptr;
  if (constant == nullptr) return {};
  if (constant->elements == 1) return Row(channels, (*constant)[0]);
  const int own_axis = axis - shape.rank + constant->shape.size();
  if (own_axis < 0 || constant->shape[own_axis] != constant->elements) return {};
  Row row(channels);
  for (int i = 0; i < channels; ++i) row[i] = (*constant)[i];
  return row;
}

void Affine::append(const Affine& outer) {
  for (size_t i = 0; i < scale.size(); ++i)
    scale[i] *= outer.scale[i], bias[i] = bias[i] * outer.scale[i] + outer.bias[i];
}

bool Affine::fits_floats() const {
  const auto fits = [](double value) { return std::isfinite(float(value)); };
  return std::all_of(scale.begin(), scale.end(), fits) &&
         std::all_of(bias.begin(), bias.end(), fits);
}

std::optional<Finish> match_finish(const Graph& graph, int step, int source, int axis, Affine start,
                                   size_t done) {
  const Shape own = source == kNone ? graph.job.shapes.of_core(step) : graph.shape(source);
  if (done == 0 && own != graph.shape(step)) return std::nullopt;
  Matcher matcher(graph, step, axis, std::move(start));
  for (size_t index = done; index < graph[step].program.size(); ++index) {
    const Operand head = index == 0 && source != kNone ? Operand{Operand::kTensor, source}
                                                       : Operand{Operand::kResult, int(index)};
    if (!matcher.take(graph[step].program[index], head)) return std::nullopt;
  }
  return matcher.result();
}

int source_of_map(const Graph& graph, int step) {
  if (!graph[step].is<steps::Map>()) return kNone;
  for (const Operand& operand : graph[step].program[0].operands) {
    if (operand.kind == Operand::kTensor && graph.shape(operand.index) == graph.shape(step) &&
        !graph[operand.index].is<steps::Constant>()) {
      return operand.index;
    }
  }
  return kNone;
}

}  // namespace convpack::plan

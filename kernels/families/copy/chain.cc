#include "kernels/families/copy/chain.h"

namespace convpack::cuda {
namespace {

Chain::Link::Join join_of(Op op) {
  using Link = Chain::Link;
  return op == Op::kAdd   ? Link::kAdd
         : op == Op::kSub ? Link::kSubtract
         : op == Op::kMul ? Link::kMultiply
         : op == Op::kDiv ? Link::kDivide
                          : Link::kNone;
}

}  // namespace

std::optional<Chain> Chain::of(const Program& program) {
  using Operand = Program::Operand;
  enum Stage { kEmpty, kScaled, kJoined, kActivated, kRounded };

  Chain chain;
  Stage reached = kEmpty;
  const auto link_for = [&](Stage stage) -> Link* {
    if (std::exchange(reached, stage) >= stage && ++chain.link_count > kMostLinks) return nullptr;
    return &chain.links[chain.link_count - 1];
  };
  const auto takes = [&](const Operand& operand) {
    if (operand.kind != Operand::kTensor || chain.tensor_count == kMostTensors) return false;
    chain.tensors[chain.tensor_count++] = operand.index;
    return true;
  };
  for (int at = 0; at < program.length; ++at) {
    const Op op = program.instructions[at].op;
    const Operand* operands = program.instructions[at].operands;
    Operand a = operands[0], b = operands[1], c = operands[2];
    const bool commutes = op == Op::kAdd || op == Op::kMul;
    if (commutes && (a.kind == Operand::kNumber || b.kind == Operand::kResult)) std::swap(a, b);
    if (at == 0 ? !takes(a) : a.kind != Operand::kResult || a.index != at - 1) return std::nullopt;
    if (op == Op::kCopy) continue;
    if (op == Op::kMul && b.kind == Operand::kResult && b.index == at - 1 &&
        program.instructions[at - 1].op == Op::kRelu) {
      chain.links[chain.link_count - 1].activation = Activation::kSquaredRelu;
      continue;
    }

    const bool has_numbers = b.kind <= Operand::kNumber && c.kind <= Operand::kNumber;
    Link* link = nullptr;
    if (join_of(op) != Link::kNone && takes(b) && (link = link_for(kJoined))) {
      link->join = join_of(op);
    } else if (has_numbers && (commutes || op == Op::kAffine) && (link = link_for(kScaled))) {
      (op == Op::kAdd ? link->bias : link->scale) = b.number;
      if (op == Op::kAffine) link->bias = c.number;
    } else if (has_numbers && activation_of(op) && (link = link_for(kActivated))) {
      link->activation = {*activation_of(op), b.number, c.number};
    } else if (has_numbers && op == Op::kFloat8 && is_compiled_scale(b.number) &&
               (link = link_for(kRounded))) {
      link->activation = link->activation.in_float8(b.number);
    }
    if (link == nullptr) return std::nullopt;
  }
  return chain;
}

}  // namespace convpack::cuda

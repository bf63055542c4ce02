#include "kernels/steps/step.h"

#include "kernels/problem/any_type.h"

namespace convpack::steps {

float Constant::operator[](int index) const { return load_any<float>(type, data, index); }

std::vector<int> Step::reads() const {
  std::vector<int> tensors = is<Concat>() ? as<Concat>()->parts : std::vector<int>{};
  if (x != kNone && !is_size()) tensors.push_back(x);
  if (const auto* product = as<Multiplication>()) tensors.push_back(product->y);
  if (const auto* attention = as<Attention>()) {
    for (int other : {attention->k, attention->v, attention->bias, attention->mask}) {
      if (other != kNone) tensors.push_back(other);
    }
  }
  for (const Instruction& instruction : program) {
    for (const Operand& operand : instruction.operands) {
      if (operand.kind == Operand::kTensor) tensors.push_back(operand.index);
    }
  }
  return tensors;
}

}  // namespace convpack::steps

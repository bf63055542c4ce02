// The shape of every step's result, and the value of every size, for given inputs.
#pragma once

#include "kernels/problem/size.h"
#include "kernels/problem/tensor.h"
#include "kernels/steps/step.h"

namespace convpack::steps {

class Shapes {
 public:
  // Refuses inputs that the steps do not fit, as far as their sizes are known.
  Shapes(const Region& region, const std::vector<SymbolicShape>& inputs);

  int count() const { return results_.size(); }
  const SymbolicShape& symbolic(int step) const { return results_[step]; }

  // These need known sizes. A core's shape is that of its result before its program.
  Shape of(int step) const { return Shape::known(results_[step]); }
  Shape of_core(int step) const { return Shape::known(cores_[step]); }
  int64_t value(SizeOperand size) const { return size_of(size).value(); }
  int64_t first_of_slice(int step) const;

 private:
  class Rules;

  Size size_of(SizeOperand size) const {
    return size.step == kNone ? Size(size.number) : results_[size.step][0];
  }

  const Region& region_;
  std::vector<SymbolicShape> results_, cores_;
};

}  // namespace convpack::steps

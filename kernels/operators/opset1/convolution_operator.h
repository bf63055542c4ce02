#pragma once

#include <functional>

#include "kernels/families/kernels.h"
#include "kernels/launch.h"
#include "kernels/operators/opset1/image_operator.h"

namespace convpack {

// An operator that is one Convolution.
class ConvolutionOperator : public ImageOperator {
 protected:
  using Use = std::function<void(const Convolution&)>;

 private:
  // Through a call, since a Convolution may point to parts that live on the stack.
  virtual void describe(const Operands& operands, const Use& use) const = 0;

  void launch(const Operands& operands, const cuda::Queue* queue) const final {
    describe(operands, [&](const Convolution& conv) { convpack::launch(conv, queue); });
  }

  std::vector<int> tactics_for(const Operands& operands) const final {
    std::vector<int> tactics;
    describe(operands, [&](const Convolution& conv) { tactics = cuda::conv_tactics(conv); });
    return tactics;
  }
};

}  // namespace convpack

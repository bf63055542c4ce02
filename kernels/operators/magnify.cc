#include "kernels/contract/image_operator.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/operators/operators.h"

namespace convpack {
namespace {

class Magnify final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, factors_, sampling_attribute_);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    require(spatial_rank == 2, "it needs a layout with two spatial axes");
    sampling_ =
        checked_choice<Sampling>(sampling_attribute_, {{"nearest", Sampling::kNearest},
                                                       {"half_pixel", Sampling::kHalfPixel},
                                                       {"align_corners", Sampling::kAlignCorners},
                                                       {"asymmetric", Sampling::kAsymmetric}});
    const auto factors = checked(factors_, 2, 1);
    factor_h_ = Divisor(factors[0]);
    factor_w_ = Divisor(factors[1]);
    ImageSignature signature;
    signature.extents[kH] = {factors[0]};
    signature.extents[kW] = {factors[1]};
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Magnification magnification{operands.type, operands.x, operands.y,
                                      factor_h_,     factor_w_,  sampling_};
    queue ? cuda::magnify(magnification, *queue) : cpu::magnify(magnification);
  }

  IntsAttribute factors_{"factors"};
  StringAttribute sampling_attribute_{"sampling"};

  Divisor factor_h_, factor_w_;
  Sampling sampling_ = Sampling::kNearest;
};

}  // namespace

OperatorType magnify_type() { return {"Magnify", {{"x"}}, make_operator<Magnify>}; }

}  // namespace convpack

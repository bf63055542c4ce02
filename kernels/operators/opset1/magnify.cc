#include "kernels/operators/opset1/image_operator.h"
#include "kernels/operators/opset1/operators.h"

namespace convpack {
namespace {

class Magnify final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, factors_, sampling_attribute_);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    require(spatial_rank == 2, "it needs a layout with two spatial axes");
    sampler_ = checked_choice<AxisSampler>(
        sampling_attribute_,
        {{"nearest", {Sampling::kNearest}},
         {"half_pixel", {Sampling::kLinear, 1, 1, Coordinates::kHalfPixel}},
         {"align_corners", {Sampling::kLinear, 1, 1, Coordinates::kAlignCorners}},
         {"asymmetric", {Sampling::kLinear}}});
    const auto factors = checked(factors_, 2, 1);
    ImageSignature signature;
    signature.extents[kH] = {factors[0]};
    signature.extents[kW] = {factors[1]};
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Volume &x = operands.x, &y = operands.y;
    const Format format{operands.type};
    Resampling r{
        Resampling::strided(x, format), Resampling::strided(y, format), {sampler_, sampler_}};
    r.axes[0].inputs = x.w, r.axes[0].outputs = y.w, r.axes[0].scale = factors_.value[1];
    r.axes[1].inputs = x.h, r.axes[1].outputs = y.h, r.axes[1].scale = factors_.value[0];
    r.channels = r.padded_channels = y.c;
    r.arrange(y.n, x.c);
    convpack::launch(r, queue);
  }

  IntsAttribute factors_{"factors"};
  StringAttribute sampling_attribute_{"sampling"};
  AxisSampler sampler_;
};

}  // namespace

OperatorType magnify_type() { return {"Magnify", {{"x"}}, make_operator<Magnify>}; }

}  // namespace convpack

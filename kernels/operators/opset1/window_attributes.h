#pragma once

#include "kernels/operators/opset1/image_operator.h"
#include "kernels/problem/sliding_window.h"

namespace convpack {

inline Reduction checked_reduction(const StringAttribute& attribute) {
  return checked_choice<Reduction>(attribute,
                                   {{"max", Reduction::kMax}, {"average", Reduction::kAverage}});
}

// The attributes that place a window, with the meanings that they have in ONNX's Conv.
class WindowAttributes {
 public:
  void visit(AttributeVisitor& visit);

  // Each checks the attributes, and sets the spatial extents of `signature`.
  void check_convolution(int spatial_rank, ImageSignature& signature);
  void check_transposed(int spatial_rank, const std::vector<int>& output_padding,
                        ImageSignature& signature);
  void check_pool(int spatial_rank, bool ceil_mode, ImageSignature& signature);
  void check_undilated_pool(int spatial_rank, bool ceil_mode, ImageSignature& signature);

  Window declared() const { return {window_.declared(1), window_.declared(2)}; }
  int taps() const { return window_.taps(); }

  // With the padding that `auto_pad` gives for these sizes.
  Window bind(const Operands& operands) const {
    return {window_.bound(1, operands.x.h), window_.bound(2, operands.x.w)};
  }
  WindowAxis bind_planes(const Operands& operands) const { return window_.bound(0, operands.x.d); }

 private:
  void read(int spatial_rank);
  void set_extents(ImageSignature& signature) const;

  IntsAttribute kernel_shape_{"kernel_shape"}, strides_{"strides"}, dilations_{"dilations"};
  IntsAttribute pads_{"pads"};
  StringAttribute auto_pad_{"auto_pad"};
  SlidingWindow window_;
};

}  // namespace convpack

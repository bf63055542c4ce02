#pragma once

#include "kernels/compute/pooling.h"
#include "kernels/contract/image_operator.h"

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

  const Window& declared() const { return window_; }
  int taps() const { return planes_.size * window_.taps(); }

  // With the padding that `auto_pad` gives for these sizes.
  Window bind(const Operands& operands) const;
  WindowAxis bind_planes(const Operands& operands) const;

 private:
  enum class Padding { kExplicit, kSameUpper, kSameLower };

  void read(int spatial_rank);
  Extent extent(const WindowAxis& axis) const;
  void pad_to_same(WindowAxis& axis, int input, int output) const;

  IntsAttribute kernel_shape_{"kernel_shape"}, strides_{"strides"}, dilations_{"dilations"};
  IntsAttribute pads_{"pads"};
  StringAttribute auto_pad_{"auto_pad"};

  Window window_;
  WindowAxis planes_;
  Padding padding_ = Padding::kExplicit;
};

}  // namespace convpack

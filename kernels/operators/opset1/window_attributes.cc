#include "kernels/operators/opset1/window_attributes.h"

namespace convpack {

void WindowAttributes::visit(AttributeVisitor& visit) {
  visit_each(visit, kernel_shape_, strides_, dilations_, pads_, auto_pad_);
}

void WindowAttributes::read(int spatial_rank) {
  require(spatial_rank > 0, "a window needs a layout with a spatial axis");
  window_ = {checked(kernel_shape_, spatial_rank, 1), checked(strides_, spatial_rank, 1),
             checked(dilations_, spatial_rank, 1), checked(pads_, 2 * spatial_rank, 0),
             checked_choice<SlidingWindow::Padding>(auto_pad_,
                                                    {{"NOTSET", SlidingWindow::kExplicit},
                                                     {"SAME_UPPER", SlidingWindow::kSameUpper},
                                                     {"SAME_LOWER", SlidingWindow::kSameLower}})};
}

void WindowAttributes::set_extents(ImageSignature& signature) const {
  signature.extents[kD] = window_.extent(0);
  signature.extents[kH] = window_.extent(1);
  signature.extents[kW] = window_.extent(2);
}

void WindowAttributes::check_convolution(int spatial_rank, ImageSignature& signature) {
  read(spatial_rank);
  window_.slide();
  set_extents(signature);
}

void WindowAttributes::check_transposed(int spatial_rank, const std::vector<int>& output_padding,
                                        ImageSignature& signature) {
  read(spatial_rank);
  window_.slide_transposed(output_padding);
  set_extents(signature);
}

void WindowAttributes::check_pool(int spatial_rank, bool ceil_mode, ImageSignature& signature) {
  read(spatial_rank);
  window_.slide_pool(ceil_mode);
  set_extents(signature);
}

// A dilated window could miss the image, and no integer stands for the maximum of nothing.
void WindowAttributes::check_undilated_pool(int spatial_rank, bool ceil_mode,
                                            ImageSignature& signature) {
  check_pool(spatial_rank, ceil_mode, signature);
  require(!window_.is_dilated(), "its window may not be dilated");
}

}  // namespace convpack

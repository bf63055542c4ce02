#include "kernels/contract/window_attributes.h"

namespace convpack {

void WindowAttributes::visit(AttributeVisitor& visit) {
  visit_each(visit, kernel_shape_, strides_, dilations_, pads_, auto_pad_);
}

void WindowAttributes::check(int spatial_rank, bool ceil_mode, ImageSignature& signature) {
  require(spatial_rank > 0, "a window needs a layout with a spatial axis");
  padding_ = checked_choice<Padding>(auto_pad_, {{"NOTSET", Padding::kExplicit},
                                                 {"SAME_UPPER", Padding::kSameUpper},
                                                 {"SAME_LOWER", Padding::kSameLower}});
  const auto sizes = checked(kernel_shape_, spatial_rank, 1);
  const auto strides = checked(strides_, spatial_rank, 1);
  const auto dilations = checked(dilations_, spatial_rank, 1);
  const auto pads = checked(pads_, 2 * spatial_rank, 0);

  const auto axis = [&](int i) {
    require(int64_t{sizes[i]} * dilations[i] <= kMaxAttribute, "attributes '", kernel_shape_.name,
            "' and '", dilations_.name, "' give a window wider than ", kMaxAttribute);
    return WindowAxis{sizes[i], strides[i], dilations[i], pads[i], pads[spatial_rank + i]};
  };
  window_ = {spatial_rank == 2 ? axis(0) : WindowAxis{}, axis(spatial_rank - 1)};
  require(int64_t{window_.h.size} * window_.w.size <= kMaxAttribute, "attribute '",
          kernel_shape_.name, "' gives more than ", kMaxAttribute, " taps");
  signature.extents[kH] = extent(window_.h, ceil_mode);
  signature.extents[kW] = extent(window_.w, ceil_mode);
}

Extent WindowAttributes::extent(const WindowAxis& axis, bool ceil_mode) const {
  if (padding_ != Padding::kExplicit) return {1, axis.stride - 1, axis.stride};
  int offset = axis.pad_before + axis.pad_after - axis.span() + axis.stride;
  // Rounding up never adds a window that starts beyond the image.
  if (ceil_mode) offset = std::min(offset, axis.pad_before) + axis.stride - 1;
  return {1, offset, axis.stride};
}

void WindowAttributes::pad_to_same(WindowAxis& axis, int input, int output) const {
  const int total = std::max(0, (output - 1) * axis.stride + axis.span() - input);
  axis.pad_before = (total + (padding_ == Padding::kSameLower)) / 2;
  axis.pad_after = total - axis.pad_before;
}

Window WindowAttributes::bind(const Operands& operands) const {
  Window window = window_;
  if (padding_ != Padding::kExplicit) {
    pad_to_same(window.h, operands.x.h, operands.y.h);
    pad_to_same(window.w, operands.x.w, operands.y.w);
  }
  return window;
}

}  // namespace convpack

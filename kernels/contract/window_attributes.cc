#include "kernels/contract/window_attributes.h"

namespace convpack {

void WindowAttributes::visit(AttributeVisitor& visit) {
  visit_each(visit, kernel_shape_, strides_, dilations_, pads_, auto_pad_);
}

void WindowAttributes::read(int spatial_rank) {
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
  window_ = {spatial_rank >= 2 ? axis(spatial_rank - 2) : WindowAxis{}, axis(spatial_rank - 1)};
  if (spatial_rank == 3) planes_ = axis(0);
  require(int64_t{planes_.size} * window_.h.size * window_.w.size <= kMaxAttribute, "attribute '",
          kernel_shape_.name, "' gives more than ", kMaxAttribute, " taps");
}

Extent WindowAttributes::extent(const WindowAxis& axis) const {
  if (padding_ != Padding::kExplicit) return {1, axis.stride - 1, axis.stride};
  const int smallest = axis.span() - axis.pad_before - axis.pad_after;
  return {1, axis.stride - smallest, axis.stride, smallest};
}

void WindowAttributes::check_convolution(int spatial_rank, ImageSignature& signature) {
  read(spatial_rank);
  signature.extents[kD] = extent(planes_);
  signature.extents[kH] = extent(window_.h);
  signature.extents[kW] = extent(window_.w);
}

void WindowAttributes::check_transposed(int spatial_rank, const std::vector<int>& output_padding,
                                        ImageSignature& signature) {
  read(spatial_rank);
  require(padding_ == Padding::kExplicit, "attribute '", auto_pad_.name, "' must be NOTSET");
  const auto grown = [](const WindowAxis& axis, int extra) {
    const int offset = axis.span() + extra - axis.pad_before - axis.pad_after - axis.stride;
    return Extent{axis.stride, offset, 1, ceil_div(std::max(1 - offset, 1), axis.stride)};
  };
  signature.extents[kH] = grown(window_.h, spatial_rank == 2 ? output_padding.front() : 0);
  signature.extents[kW] = grown(window_.w, output_padding.back());
}

void WindowAttributes::check_pool(int spatial_rank, bool ceil_mode, ImageSignature& signature) {
  read(spatial_rank);
  const auto pooled = [&](const WindowAxis& axis) {
    require(std::max(axis.pad_before, axis.pad_after) < axis.span(),
            "a pool's padding must be narrower than its window");
    Extent result = extent(axis);
    if (padding_ != Padding::kExplicit) return result;
    // Rounding up never adds a window that starts beyond the image.
    if (ceil_mode)
      result.offset = std::min<int64_t>(result.offset, axis.pad_before) + axis.stride - 1;
    // ONNX Runtime lets a lone window overhang by less than a stride, and models rely on it.
    result.smallest_input -= axis.stride - 1;
    result.minimum = 1;
    return result;
  };
  signature.extents[kH] = pooled(window_.h);
  signature.extents[kW] = pooled(window_.w);
}

// A dilated window could miss the image, and no integer stands for the maximum of nothing.
void WindowAttributes::check_undilated_pool(int spatial_rank, bool ceil_mode,
                                            ImageSignature& signature) {
  check_pool(spatial_rank, ceil_mode, signature);
  require(window_.h.dilation == 1 && window_.w.dilation == 1, "its window may not be dilated");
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

WindowAxis WindowAttributes::bind_planes(const Operands& operands) const {
  WindowAxis axis = planes_;
  if (padding_ != Padding::kExplicit) pad_to_same(axis, operands.x.d, operands.y.d);
  return axis;
}

}  // namespace convpack

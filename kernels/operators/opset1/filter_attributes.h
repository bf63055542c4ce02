#pragma once

#include "kernels/operators/opset1/image_operator.h"
#include "kernels/problem/convolution.h"

namespace convpack {

// The channel counts of a convolution, plain or transposed.
class FilterAttributes {
 public:
  void visit(AttributeVisitor& visit) { visit_each(visit, channels_, filters_, group_); }

  // Checks the attributes, and sets the channels on both sides of `signature`.
  void check(ImageSignature& signature) {
    const int channels = checked(channels_, 1), filters = checked(filters_, 1);
    const int groups = checked(group_, 1);
    require(channels % groups == 0 && filters % groups == 0, "attribute '", group_.name, "' is ",
            groups, ", which does not divide ", channels, " channels and ", filters, " filters");
    signature.channels = channels;
    signature.extents[kC] = Extent::constant(filters);
  }

  int filters() const { return static_cast<int>(filters_.value); }
  int groups() const { return static_cast<int>(group_.value); }
  bool depthwise() const { return is_depthwise(channels_.value, group_.value); }

  // What so many taps take of the packed weights: rows if depthwise, and columns if not.
  int64_t packed_length(int64_t taps, int alignment = kFilterAlignment) const {
    return depthwise() ? taps : round_up<int64_t>(taps * channels_.value / groups(), alignment);
  }

  Shape packed_shape(int64_t length) const {
    return depthwise() ? Shape{length, filters()} : Shape{filters(), length};
  }

 private:
  IntAttribute channels_{"channels"}, filters_{"filters"}, group_{"group"};
};

}  // namespace convpack

#pragma once

#include <functional>

#include "kernels/operators/opset1/filter_attributes.h"
#include "kernels/operators/opset1/window_attributes.h"
#include "kernels/problem/phase.h"

namespace convpack {

// The channels and the window of a transposed convolution, and its phases.
class TransposedAttributes {
 public:
  void visit(AttributeVisitor& visit);

  // Checks the attributes, sets the extents of `signature`, and appends the weights to it.
  void check(int spatial_rank, int alignment, ImageSignature& signature);

  const FilterAttributes& filters() const { return filters_; }
  int taps() const { return window_.taps(); }
  bool has_taps(int phase) const { return phases_[phase].first.has_taps(); }
  int phases() const { return static_cast<int>(phases_.size()); }

  // Calls `use(conv, number)` for each phase that has outputs.
  void for_each_phase(const Operands& operands, const Epilogue& epilogue,
                      const std::function<void(Convolution, int)>& use) const;

 private:
  FilterAttributes filters_;
  WindowAttributes window_;
  IntsAttribute output_padding_{"output_padding"};

  std::vector<std::pair<Phase, int64_t>> phases_;  // With the starts of their weights.
  int64_t packed_length_ = 0;
};

}  // namespace convpack

// Decides where results go: channels-last and padded for convolutions, and straight into a
// concatenation or an output where that is what reads them.
#pragma once

#include "kernels/plan/layers.h"

namespace convpack::plan {

class Placement {
 public:
  explicit Placement(const Layers& layers);

  // Of a region's input or output.
  View edge(int step) const;

  // The axis that the step's readers want innermost, or else `otherwise`.
  int inner_axis(int step, int otherwise) const {
    return wanted_[step] != kNone ? wanted_[step] : otherwise;
  }

  // The place in which a later step needs that result. It is regular, and has the step's format.
  // `inner` is the axis that its writer would have innermost.
  std::optional<View> home(int step, int inner);

  // The step's home, or else a new buffer in the layout that its readers want.
  View room(int step, int inner);

  bool has_room(int step) const { return rooms_[step].has_value(); }

  // Of one part of a concatenation's room.
  View slot(int concat, int inner, int64_t first, int64_t count);

  // The order of axes in memory that spares a reshape its copy, if the step's reader transposes it
  // for one. `inner` comes last.
  std::optional<std::vector<int>> order_for_readers(int step, int inner) const;

  View fresh(const Format& format, const Shape& shape, int inner, int64_t width);
  View fresh(const Format& format, const Shape& shape, const std::vector<int>& order,
             int64_t width);

  const std::vector<int64_t>& buffer_bytes() const { return buffer_bytes_; }

 private:
  struct Claim {
    int reader = kNone;
    int64_t first = 0;  // Within a concatenation.
  };

  void pass_back_wish(int step);
  void claim_sources(int step);
  void claim(int step, int reader, int64_t first = 0);
  int sliced_whole(const std::vector<int>& parts, size_t first, int axis) const;

  const Graph& graph_;
  const Layers& layers_;
  std::vector<int> wanted_;
  std::vector<Claim> claims_;
  std::vector<std::optional<View>> rooms_;
  std::vector<int64_t> buffer_bytes_;
  int depth_ = 0;
};

}  // namespace convpack::plan

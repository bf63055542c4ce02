// Where a tensor's elements lie. Making a view of a view launches nothing.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "kernels/problem/tensor.h"

namespace convpack::plan {

struct Span {
  bool operator==(const Span& other) const { return size == other.size && stride == other.stride; }

  int64_t size, stride;
};

// Nested loops, from the outermost, that visit elements in the order of their indices.
using Spans = std::vector<Span>;

inline bool has(const std::vector<int>& axes, int axis) {
  return std::count(axes.begin(), axes.end(), axis) > 0;
}

// Of a transposition.
std::vector<int> inverse(const std::vector<int>& order);

// The axis of `to` whose elements are as far apart in their order as those along `axis` of `from`,
// or -1.
int same_axis(const Shape& from, int axis, const Shape& to);

// The spans need not end where the shape's axes do. So a reshape changes only the shape, and after
// a shuffle one axis may be several spans. What returns nothing needs a copy first.
struct View {
  static View of(const Tensor& tensor, const Format& format);

  // Dense, with `inner` as the innermost axis, in `width` elements.
  static View dense(void* data, const Format& format, const Shape& shape, int inner, int64_t width);

  bool is_empty() const { return shape.elements() == 0; }
  bool has_elements_of(const View& other) const;

  std::optional<std::vector<Spans>> by_axis() const;
  std::optional<Tensor> plain() const;  // If each axis has one stride.

  // The axis whose elements lie nearest to each other.
  int inner_axis() const;

  // The size of that axis, with its padding.
  int64_t width(int axis) const;

  // Of a regular view: its spare elements.
  View padding() const;

  // Whether it is plain, and any padding follows one of its axes.
  bool is_regular() const;

  std::optional<View> with(const Shape& target, const std::vector<Spans>& axes) const;
  View reshaped(const Shape& target) const;
  std::optional<View> transposed(const std::vector<int>& order) const;
  std::optional<View> sliced(int axis, int64_t first, int64_t count, int64_t step = 1) const;
  std::optional<View> expanded(const Shape& target) const;

  char* data = nullptr;
  Format format;
  Shape shape;
  Spans spans;

  // Each `channels` adjacent elements have `spare` more after them. Whoever writes the view keeps
  // those finite, so that a convolution can read them against weights of zero.
  int64_t channels = 0, spare = 0;
};

}  // namespace convpack::plan

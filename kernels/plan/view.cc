#include "kernels/plan/view.h"

namespace convpack::plan {
namespace {

void append(Spans& spans, Span inner) {
  if (inner.size == 1) return;
  if (!spans.empty() && spans.back().stride == inner.size * inner.stride) {
    spans.back() = {spans.back().size * inner.size, inner.stride};
  } else {
    spans.push_back(inner);
  }
}

// Calls `take(axis, span)` from the innermost span outwards. False if an axis ends within a span
// whose size it does not divide.
template <class Take>
bool distribute(const View& view, const Take& take) {
  auto next = view.spans.rbegin();
  Span rest{1, 0};
  for (int axis = view.shape.rank - 1; axis >= 0 && !view.is_empty(); --axis) {
    for (int64_t needed = view.shape[axis]; needed > 1;) {
      if (rest.size == 1) rest = *next++;
      const int64_t size = std::min(needed, rest.size);
      if (std::max(needed, rest.size) % size != 0 || !take(axis, Span{size, rest.stride}))
        return false;
      needed /= size, rest = {rest.size / size, rest.stride * size};
    }
  }
  return true;
}

}  // namespace

int same_axis(const Shape& from, int axis, const Shape& to) {
  int found = -1;
  for (int other = to.rank - 1; other >= 0 && from.rank > 0; --other) {
    if (to.elements(other + 1) == from.elements(axis + 1) && (found == -1 || to[found] == 1) &&
        (to[other] > 1 || from[axis] == 1)) {
      found = other;
    }
  }
  return found;
}

std::vector<int> inverse(const std::vector<int>& order) {
  std::vector<int> result(order.size());
  for (size_t axis = 0; axis < order.size(); ++axis) result[order[axis]] = axis;
  return result;
}

View View::of(const Tensor& tensor, const Format& format) {
  View view{static_cast<char*>(tensor.data), format, tensor.shape};
  for (int axis = 0; axis < tensor.shape.rank && !view.is_empty(); ++axis)
    append(view.spans, {tensor.shape[axis], tensor.strides[axis]});
  return view;
}

View View::dense(void* data, const Format& format, const Shape& shape, int inner, int64_t width) {
  Tensor tensor{data, shape, {}};
  int64_t stride = width;
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = axis == inner ? 1 : stride;
    if (axis != inner) stride *= shape[axis];
  }
  View view = of(tensor, format);
  if (shape.rank > 0) view.channels = shape[inner], view.spare = width - shape[inner];
  return view;
}

bool View::has_elements_of(const View& other) const {
  return data == other.data && spans == other.spans && format == other.format;
}

std::optional<std::vector<Spans>> View::by_axis() const {
  std::vector<Spans> axes(shape.rank);
  const auto take = [&](int axis, Span span) {
    return axes[axis].insert(axes[axis].begin(), span), true;
  };
  return distribute(*this, take) ? std::optional(axes) : std::nullopt;
}

std::optional<Tensor> View::plain() const {
  Tensor tensor{data, shape, {}};
  const auto take = [&](int axis, Span span) {
    return tensor.strides[axis] = span.stride, span.size == shape[axis];
  };
  return distribute(*this, take) ? std::optional(tensor) : std::nullopt;
}

int View::inner_axis() const {
  // A lone channel could be any axis of one element, and the batch's is the least likely.
  for (int i = 1; spare > 0 && i <= shape.rank; ++i) {
    if (width(i % shape.rank) > shape[i % shape.rank]) return i % shape.rank;
  }
  int inner = std::max(0, shape.rank - 1);
  int64_t least = INT64_MAX;
  distribute(*this, [&](int axis, Span span) {
    if (span.stride != 0 && std::abs(span.stride) < least)
      least = std::abs(span.stride), inner = axis;
    return true;
  });
  return inner;
}

int64_t View::width(int axis) const {
  if (spare == 0 || shape[axis] != channels) return shape[axis];
  const std::optional<Tensor> tensor = plain();
  return channels + (tensor && (channels == 1 || tensor->strides[axis] == 1) ? spare : 0);
}

View View::padding() const {
  Tensor tensor = *plain();
  const int axis = inner_axis();
  tensor.data = data + channels * size_of(format.type);
  tensor.shape[axis] = spare, tensor.strides[axis] = 1;
  return of(tensor, format);
}

bool View::is_regular() const {
  return plain() && (spare == 0 || (shape.rank > 0 && width(inner_axis()) > shape[inner_axis()]));
}

View View::reshaped(const Shape& target) const {
  View view = *this;
  view.shape = target;
  return view;
}

std::optional<View> View::with(const Shape& target, const std::vector<Spans>& axes) const {
  View view{data, format, target, {}, channels, spare};
  for (const Spans& axis : axes) {
    for (Span span : axis) append(view.spans, span);
  }
  if (view.is_empty()) view.spans.clear();
  return view.spans.size() <= kMaxRank ? std::optional(view) : std::nullopt;
}

std::optional<View> View::transposed(const std::vector<int>& order) const {
  const auto axes = by_axis();
  if (!axes) return std::nullopt;
  Shape target = shape;
  std::vector<Spans> moved;
  for (int axis : order) target[moved.size()] = shape[axis], moved.push_back((*axes)[axis]);
  return with(target, moved);
}

std::optional<View> View::sliced(int axis, int64_t first, int64_t count, int64_t step) const {
  auto axes = by_axis();
  if (!axes) return std::nullopt;
  Shape target = shape;
  target[axis] = count;
  Spans& own = (*axes)[axis];
  if (own.empty() || count == 0) return with(target, *axes);
  const int64_t unit = shape[axis] / own[0].size, offset = first / unit * own[0].stride;
  if (unit > 1 && (step != 1 || first % unit != 0 || count % unit != 0)) return std::nullopt;
  own[0] = {count / unit, count > unit ? own[0].stride * step : 0};
  std::optional<View> view = with(target, *axes);
  if (view) view->data += offset * size_of(format.type);
  return view;
}

std::optional<View> View::expanded(const Shape& target) const {
  if (target.elements() == shape.elements()) return reshaped(target);
  auto axes = by_axis();
  if (!axes) return std::nullopt;
  axes->insert(axes->begin(), target.rank - shape.rank, {});
  for (int axis = 0; axis < target.rank; ++axis) {
    if ((*axes)[axis].empty()) (*axes)[axis] = {{target[axis], 0}};
  }
  return with(target, *axes);
}

}  // namespace convpack::plan

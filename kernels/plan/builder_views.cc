#include "kernels/plan/builder.h"

namespace convpack::plan {
namespace {

using namespace steps;

// All parts as one view, if they lie side by side already.
std::optional<View> joined(const std::vector<View>& parts, int axis, const Shape& shape) {
  std::optional<Tensor> whole = parts[0].plain();
  if (!whole || parts[0].shape[axis] == 1 || (parts[0].spare > 0 && parts[0].inner_axis() != axis))
    return std::nullopt;
  whole->shape = shape;
  View view = View::of(*whole, parts[0].format);
  int64_t first = 0;
  for (const View& part : parts) {
    if (!view.sliced(axis, first, part.shape[axis])->has_elements_of(part)) return std::nullopt;
    first += part.shape[axis];
  }
  return view;
}

// For a view whose spans cut across its axes: one whose elements are adjacent, or else the last.
int axis_of_adjacent(const View& view) {
  int64_t unit = 1;
  auto span = view.spans.rbegin();
  for (; span != view.spans.rend() && span->stride != 1; ++span) unit *= span->size;
  for (int axis = 0; axis < view.shape.rank && span != view.spans.rend(); ++axis) {
    if (view.shape.elements(axis + 1) == unit && span->size % view.shape[axis] == 0) return axis;
  }
  return view.shape.rank - 1;
}

}  // namespace

std::optional<int64_t> even_pitch(const View& view, int axis) {
  const std::optional<View> pixels = view.sliced(axis, 0, 1);
  if (!pixels || pixels->spans.size() > 1) return std::nullopt;
  if (pixels->spans.empty()) return 0;
  return pixels->spans[0].stride > 0 ? std::optional(pixels->spans[0].stride) : std::nullopt;
}

View Builder::build_view(int step) {
  const Step& own = graph_[step];
  const Shape& shape = graph_.shape(step);
  if (const auto* transpose = own.as<Transpose>())
    return transposed(view_of(own.x), transpose->order);
  if (const Spacing* spacing = layers_.spacing(own.x)) return build_piece(step, *spacing);
  const auto attempt = [&](const View& x) -> std::optional<View> {
    if (const auto* slice = own.as<Slice>()) {
      return x.sliced(slice->axis, graph_.job.shapes.first_of_slice(step), shape[slice->axis],
                      slice->step);
    }
    return own.is<Expand>() ? x.expanded(shape) : x.reshaped(shape);
  };
  const std::optional<View> view = attempt(view_of(own.x));
  return view ? *view : attempt(plain(view_of(own.x))).value();
}

// A slice takes one piece, and a reshape makes each piece a row.
View Builder::build_piece(int step, const Spacing& spacing) {
  const View& x = view_of(graph_[step].x);
  Shape shape = graph_.shape(step);
  if (const auto* slice = graph_[step].as<Slice>())
    return spacing.piece(x, slice->axis, graph_.job.shapes.first_of_slice(step),
                         shape[slice->axis]);
  const int last = shape.rank - 1;
  const int64_t count = std::exchange(shape[last], padded_width(shape[last]));
  return spacing.piece(x.reshaped(shape), last, 0, count);
}

View Builder::build_concat(int step) {
  const auto& [axis, sources] = *graph_[step].as<Concat>();
  std::vector<View> parts;
  for (int source : sources) {
    if (graph_.shape(source).elements() > 0) parts.push_back(view_of(source));
  }
  if (parts[0].format == graph_.format(step) && !placement_.has_room(step) &&
      !layers_.spacing(step)) {
    if (parts.size() == 1) return parts[0];
    if (const auto view = joined(parts, axis, graph_.shape(step))) return *view;
  }
  const int inner = parts[0].inner_axis();
  int64_t first = 0;
  for (const View& part : parts) {
    copy(part, placement_.slot(step, inner, first, part.shape[axis]));
    first += part.shape[axis];
  }
  return placement_.room(step, inner);
}

View Builder::dense_copy(const View& view) {
  const int last = std::max(view.shape.rank - 1, 0);
  const View y =
      placement_.fresh(view.format, view.shape, last, view.shape.rank ? view.shape[last] : 1);
  // A dense result ends its spans wherever another view does.
  for (Mapping& mapping : mappings(copying(), y, {view})) add(mapping);
  return y;
}

// The copy keeps the innermost axis where it can, and then moves whole runs.
View Builder::plain(const View& view) {
  if (view.plain()) return view;
  const int inner = view.by_axis() ? view.inner_axis() : axis_of_adjacent(view);
  const View y = placement_.fresh(view.format, view.shape, inner, view.shape[inner]);
  const std::vector<Mapping> found = mappings(copying(), y, {view});
  for (const Mapping& mapping : found) add(mapping);
  return found.empty() ? dense_copy(view) : y;
}

View Builder::expanded(const View& view, const Shape& shape) {
  const std::optional<View> wide = view.expanded(shape);
  return wide ? *wide : plain(view).expanded(shape).value();
}

View Builder::transposed(const View& view, const std::vector<int>& order) {
  const std::optional<View> moved = view.transposed(order);
  return moved ? *moved : plain(view).transposed(order).value();
}

View Builder::arranged(const View& view, int axis, const Format& format, int64_t width,
                       bool is_dense) {
  const auto serves = [&](const View& other) {
    if (other.format != format || other.shape != view.shape || !has_runs(other, axis, width))
      return false;
    const std::optional<int64_t> pitch = even_pitch(other, axis);
    return pitch && (*pitch == 0 || (is_dense ? *pitch == width : *pitch >= width));
  };
  if (serves(view)) return view;
  const auto [first, end] = arrangements_.equal_range(view.data);
  for (auto entry = first; entry != end; ++entry) {
    const auto& [source, result] = entry->second;
    if (source.has_elements_of(view) && serves(result.reshaped(view.shape)))
      return result.reshaped(view.shape);
  }
  const View y = placement_.fresh(format, view.shape, axis, width);
  copy(view, y);
  arrangements_.insert({view.data, {view, y}});
  return y;
}

}  // namespace convpack::plan

#include "kernels/plan/placement.h"

namespace convpack::plan {

using namespace steps;

Placement::Placement(const Layers& layers)
    : graph_(layers.graph),
      layers_(layers),
      wanted_(graph_.size(), kNone),
      claims_(graph_.size()),
      rooms_(graph_.size()),
      buffer_bytes_(graph_.job.edges.size()) {
  // Backwards, so that of several concatenations of a growing list, the longest holds the parts.
  for (int step = graph_.size() - 1; step >= 0; --step) {
    if (!graph_.is_needed(step) || graph_.shape(step).elements() == 0) continue;
    pass_back_wish(step);
    claim_sources(step);
  }
}

void Placement::pass_back_wish(int step) {
  const Step& own = graph_[step];
  const auto wish = [&](int source, int axis) {
    if (wanted_[source] == kNone) wanted_[source] = axis;
  };
  int axis = wanted_[step];
  if (own.is<Product, Shift, Pool, BatchNorm>()) {
    axis = own.is<Product>() && !own.as<Product>()->is_conv() ? own.core_rank - 1 : 1;
    wanted_[own.x] = axis;
  }
  if (own.is<steps::Multiplication, steps::Attention>()) {
    const auto* product = own.as<steps::Multiplication>();
    for (int source : own.reads())
      wish(source,
           std::max(graph_[source].rank - (product && source == product->y ? 2 : 1), kNone));
    return;
  }
  if (const auto* norm = own.as<Norm>(); norm && own.rank == own.core_rank) {
    if (norm->groups > 0 || (own.rank > 3 && norm->axes.size() > 1))
      axis = 1;
    else if (norm->axes.size() == 1 && axis == kNone)
      axis = norm->axes[0];
  }
  if (axis == kNone) return;
  if (const auto* transpose = own.as<Transpose>()) return wish(own.x, transpose->order[axis]);
  if (own.is<Reshape>())
    return wish(own.x, same_axis(graph_.shape(step), axis, graph_.shape(own.x)));
  for (int source : own.reads()) {
    if (graph_[source].rank == own.rank && graph_.shape(source)[axis] > 1) wish(source, axis);
  }
}

void Placement::claim(int step, int reader, int64_t first) {
  if (claims_[step].reader == kNone && graph_.format(step) == graph_.format(reader))
    claims_[step] = {reader, first};
}

// The tensor of which the parts from `first` on are all the slices in order, as after a Split.
int Placement::sliced_whole(const std::vector<int>& parts, size_t first, int axis) const {
  const int whole = graph_[parts[first]].x;
  int64_t reached = 0;
  for (size_t i = first; i < parts.size(); ++i) {
    const auto* slice = graph_[parts[i]].as<Slice>();
    if (!slice || slice->axis != axis || slice->step != 1 || graph_[parts[i]].x != whole ||
        graph_.job.shapes.first_of_slice(parts[i]) != reached) {
      break;
    }
    if ((reached += graph_.shape(parts[i])[axis]) == graph_.shape(whole)[axis]) return whole;
  }
  return kNone;
}

void Placement::claim_sources(int step) {
  const Step& own = graph_[step];
  if (own.is<Output>() ||
      ((graph_.only_reshapes(step) || own.is<Transpose>()) && claims_[step].reader != kNone))
    claim(own.x, step);
  const auto* concat = own.as<Concat>();
  for (size_t i = 0, first = 0; concat && i < concat->parts.size(); ++i) {
    const int whole = layers_.spacing(step) ? kNone : sliced_whole(concat->parts, i, concat->axis);
    claim(whole != kNone ? whole : concat->parts[i], step, first);
    first += graph_.shape(concat->parts[i])[concat->axis];
  }
}

View Placement::edge(int step) const {
  const Step& own = graph_[step];
  const int buffer = own.is<Input>() ? own.as<Input>()->position
                                     : graph_.job.region.inputs.size() + own.as<Output>()->position;
  Tensor tensor = graph_.job.edges[buffer];
  tensor.data = Address{buffer, Address::misalignment(tensor.data)}.pointer();
  return View::of(tensor, own.format);
}

std::optional<View> Placement::home(int step, int inner) {
  constexpr int kDeepest = 64;  // A longer chain of views costs a copy, and not the stack.
  const auto [reader, first] = claims_[step];
  if (reader == kNone || depth_ == kDeepest) return std::nullopt;
  const Step& own = graph_[reader];
  const Shape& shape = graph_.shape(step);
  std::optional<View> view;
  ++depth_;
  if (own.is<Output>()) {
    view = edge(reader);
  } else if (const auto* concat = own.as<Concat>()) {
    view = slot(reader, inner, first, shape[concat->axis]);
  } else if (const auto* transpose = own.as<Transpose>()) {
    const std::vector<int> back = inverse(transpose->order);
    if ((view = home(reader, back.empty() ? 0 : back[inner]))) view = view->transposed(back);
  } else {
    const int axis = same_axis(shape, inner, graph_.shape(reader));
    if ((view = home(reader, axis != kNone ? axis : std::max(own.rank - 1, 0))))
      view = view->reshaped(shape);
  }
  --depth_;
  return view && view->is_regular() ? view : std::nullopt;
}

View Placement::room(int step, int inner) {
  if (rooms_[step]) return *rooms_[step];
  Shape shape = graph_.shape(step);
  if (const Spacing* spacing = layers_.spacing(step)) {
    shape[1] = spacing->order.size();
    return *(rooms_[step] = fresh(graph_.format(step), shape, 1, shape[1]));
  }
  inner = inner_axis(step, inner);
  std::optional<View> view = home(step, inner);
  // An output's layout is not one that convolutions read, and its parts would each need a copy.
  if (view && wanted_[step] != kNone && shape[inner] > 1 && view->inner_axis() != inner &&
      view->shape.elements() > shape[inner]) {
    view.reset();
  }
  if (!view) {
    const int64_t channels = shape.rank > 0 ? shape[inner] : 1;
    const bool pads = wanted_[step] != kNone && channels <= kMaxAttribute;
    const bool is_word = channels <= 4 && size_of(graph_.format(step).type) == 1;
    const int64_t width = !pads ? channels : is_word ? 4 : padded_width(channels);
    const auto order = graph_[step].is<Concat>() ? std::nullopt : order_for_readers(step, inner);
    view = order ? fresh(graph_.format(step), shape, *order, width)
                 : fresh(graph_.format(step), shape, inner, width);
  }
  return *(rooms_[step] = view);
}

View Placement::slot(int concat, int inner, int64_t first, int64_t count) {
  const View whole = room(concat, inner);
  const int axis = graph_[concat].as<Concat>()->axis;
  if (const Spacing* spacing = layers_.spacing(concat))
    return spacing->piece(whole, axis, first, count);
  View view = *whole.sliced(axis, first, count);
  if (whole.spare > 0 && whole.inner_axis() == axis) {
    view.channels = count;
    if (first + count < whole.shape[axis]) view.spare = 0;
  }
  return view;
}

std::optional<std::vector<int>> Placement::order_for_readers(int step, int inner) const {
  int reader = graph_.sole_reader(step);
  if (reader != kNone && graph_[reader].is<Reshape>() && graph_.shape(reader) == graph_.shape(step))
    reader = graph_.sole_reader(reader);
  const auto* transpose = reader != kNone ? graph_[reader].as<Transpose>() : nullptr;
  if (!transpose || transpose->order.empty() || transpose->order.back() != inner ||
      graph_.sole_reader(reader) == kNone || !graph_[graph_.sole_reader(reader)].is<Reshape>()) {
    return std::nullopt;
  }
  return transpose->order;
}

View Placement::fresh(const Format& format, const Shape& shape, const std::vector<int>& order,
                      int64_t width) {
  Shape moved = shape;
  for (int axis = 0; axis < shape.rank; ++axis) moved[axis] = shape[order[axis]];
  return *fresh(format, moved, shape.rank - 1, width).transposed(inverse(order));
}

View Placement::fresh(const Format& format, const Shape& shape, int inner, int64_t width) {
  const int buffer = buffer_bytes_.size();
  require(buffer < Address::kMaxBuffers, "it needs more than ", Address::kMaxBuffers, " buffers");
  const int64_t rows = shape.rank > 0 ? shape.elements() / shape[inner] : 1;
  require(1.0 * rows * width * size_of(format.type) < int64_t{1} << Address::kOffsetBits,
          "a tensor of shape ", shape, " is too large");
  buffer_bytes_.push_back(rows * width * size_of(format.type));
  return View::dense(Address{buffer, 0}.pointer(), format, shape, inner, width);
}

}  // namespace convpack::plan

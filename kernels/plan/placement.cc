#include "kernels/plan/placement.h"

#include "kernels/plan/layers.h"

namespace convpack::plan {
namespace {

using namespace steps;

// The axis of `to` whose elements are as far apart in their order as those along `axis` of `from`.
int same_axis(const Shape& from, int axis, const Shape& to) {
  int found = kNone;
  for (int other = to.rank - 1; other >= 0 && from.rank > 0; --other) {
    if (to.elements(other + 1) == from.elements(axis + 1) && (found == kNone || to[found] == 1) &&
        (to[other] > 1 || from[axis] == 1)) {
      found = other;
    }
  }
  return found;
}

}  // namespace

Placement::Placement(const Graph& graph)
    : graph_(graph),
      wanted_(graph.size(), kNone),
      claims_(graph.size()),
      rooms_(graph.size()),
      buffer_bytes_(graph.job.edges.size()) {
  // Backwards, so that of several concatenations of a growing list, the longest holds the parts.
  for (int step = graph.size() - 1; step >= 0; --step) {
    if (!graph.is_needed(step) || graph.shape(step).elements() == 0) continue;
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
    const int whole = sliced_whole(concat->parts, i, concat->axis);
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
    view = slot(room(reader, inner), concat->axis, first, shape[concat->axis]);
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
  const Shape& shape = graph_.shape(step);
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
    view = fresh(graph_.format(step), shape, inner,
                 !pads     ? channels
                 : is_word ? 4
                           : padded_width(channels));
  }
  return *(rooms_[step] = view);
}

View Placement::slot(const View& room, int axis, int64_t first, int64_t count) {
  View view = *room.sliced(axis, first, count);
  if (room.spare > 0 && room.inner_axis() == axis) {
    view.channels = count;
    if (first + count < room.shape[axis]) view.spare = 0;
  }
  return view;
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

#include <numeric>

#include "kernels/families/norm/layout.h"
#include "kernels/plan/builder.h"

namespace convpack::plan {
namespace {

using steps::Norm;

constexpr int kMostRowChannels = Standardization::kMostRowChannels;

// The axis of the channels, and their groups in an image. With no groups, each pixel is a row.
struct Reading {
  int axis, groups;
};

// The ways in which the kernels can take a norm, from the one that best suits the layout of x.
std::vector<Reading> readings_of(const Norm& norm, const View& x) {
  const Shape& shape = x.shape;
  const int count = norm.axes.size(), inner = x.inner_axis();
  std::vector<Reading> readings;
  const auto try_images = [&](int axis) {
    const bool has_channels = has(norm.axes, axis);
    if (axis == 0 || axis >= shape.rank || shape[axis] > kMaxAttribute || has(norm.axes, 0) ||
        count - has_channels != shape.rank - 2 || (has_channels && shape[axis] < 8)) {
      return;
    }
    readings.push_back({axis, norm.groups > 0 ? norm.groups : has_channels ? 1 : int(shape[axis])});
  };
  const bool are_rows = norm.groups == 0 && count == 1 && shape[norm.axes[0]] <= kMostRowChannels;
  if (are_rows && norm.axes[0] == inner) readings.push_back({inner, 0});
  if (norm.groups == 0 && shape.rank > 2) try_images(inner);
  if (are_rows) readings.push_back({norm.axes[0], 0});
  if (norm.groups > 0 || shape.rank > 2 || !has(norm.axes, 1)) try_images(1);
  return readings;
}

// Whether the epilogue can have its images with any strides.
bool keeps_rows(const Shape& shape, int axis, int groups) {
  return groups > 0 && shape.rank == 4 && axis == 1 && shape[3] % Standardization::kStrip == 0;
}

}  // namespace

View Builder::build_norm(int step) {
  const Norm& norm = *graph_[step].as<Norm>();
  const View& x = view_of(graph_[step].x);
  const Format& result = graph_.format(step);
  const Format format = is_integer(result.type) ? Format{} : result;
  // A copy to the layout in which the kernel takes the program costs less than the program's
  // launch.
  const std::vector<Reading> readings = readings_of(norm, x);
  for (const auto& [axis, groups] : readings) {
    const auto finish = match_finish(graph_, step, kNone, axis, Affine(x.shape[axis]));
    if (!finish || !can_write(format.type, *finish, result, graph_)) continue;
    return layers_.pads[step] != kNone && keeps_rows(x.shape, axis, groups)
               ? standardized_and_padded(step, x, groups, *finish)
               : standardized(norm, x, axis, groups, *finish, format, placement_.home(step, axis));
  }
  if (!readings.empty()) {
    const auto [axis, groups] = readings[0];
    return build_program(
        step, standardized(norm, x, axis, groups, {Affine(x.shape[axis])}, Format{}, {}));
  }

  // Otherwise, the elements of each result are put together, as one row or one image.
  Shape shape = x.shape;
  std::vector<int> axes = norm.axes, order;
  if (norm.groups > 0) {
    std::copy_backward(&shape[1], &shape[0] + shape.rank, &shape[1] + shape.rank);
    ++shape.rank, shape[1] = norm.groups, shape[2] /= norm.groups;
    for (int& axis : axes) axis += axis > 1;
    axes.push_back(2);
  }
  int64_t length = 1;
  for (int axis = 0; axis < shape.rank; ++axis) {
    has(axes, axis) ? void(length *= shape[axis]) : order.push_back(axis);
  }
  std::sort(axes.begin(), axes.end());
  order.insert(order.end(), axes.begin(), axes.end());
  const View moved = transposed(x.reshaped(shape), order);
  const int64_t channels = length <= kMostRowChannels ? length : std::gcd<int64_t>(length, 256);
  const View images = moved.reshaped({shape.elements() / length, length / channels, channels});
  const View y = standardized(norm, images, 2, 1, {Affine(channels)}, Format{}, {});
  return build_program(step, transposed(y.reshaped(moved.shape), inverse(order)).reshaped(x.shape));
}

// All of its tensors are dense, so one launch can index them.
void Builder::build_moving_norm(const MovingNorm& moving) {
  const Norm& norm = *graph_[moving.step].as<Norm>();
  const Format& format = graph_.format(moving.step);
  const Shape& shape = graph_.shape(moving.step);
  const int channels = shape[shape.rank - 1], count = shape.elements() / channels;
  const auto rows = [&](const View& view) {
    return Image{view.data, count, channels, 1, 1, channels, 1};
  };
  const auto read = [&](const View& view) {
    return rows(arranged(view, view.shape.rank - 1, view.format, channels, /*is_dense=*/true));
  };
  const auto written = [&](int step) {
    const Shape& own = graph_.shape(step);
    return rows(*(views_[step] = placement_.fresh(format, own, own.rank - 1, channels)));
  };
  steps_ = moving.moves, steps_.push_back(moving.step);
  if (moving.sum != kNone) steps_.push_back(moving.sum);
  std::sort(steps_.begin(), steps_.end());

  const View& x = view_of(moving.x);
  Standardization s{x.format.type, format.type,
                    read(x),       float_epilogue(moving.finish, in_order(channels, channels)),
                    channels,      1,
                    norm.measure,  norm.epsilon};
  s.order = moving.order, s.epilogue.y = written(moving.result);
  if (moving.finish.residual != kNone)
    s.epilogue.residual = read(expanded(view_of(moving.finish.residual), shape));
  if (moving.sum != kNone) s.addend = read(view_of(moving.addend)), s.sums = written(moving.sum);
  add(s);
}

// The norm's own result is the middle of the pad's.
View Builder::standardized_and_padded(int step, const View& x, int groups, const Finish& finish) {
  const int pad = layers_.pads[step];
  const auto reflections = reflections_of(graph_, pad);
  const View whole =
      placement_.fresh(graph_.format(pad), graph_.shape(pad), 1, padded_width(x.shape[1]));
  views_[pad] = whole, steps_.push_back(pad);
  return standardized(*graph_[step].as<Norm>(), x, 1, groups, finish, whole.format,
                      whole.sliced(2, reflections[0].before, x.shape[2])
                          ->sliced(3, reflections[1].before, x.shape[3]),
                      reflections);
}

View Builder::standardized(const Norm& norm, const View& given, int axis, int groups,
                           const Finish& finish, const Format& format, std::optional<View> y,
                           std::array<Reflection, 2> reflections) {
  const Shape& shape = given.shape;
  const int channels = shape[axis], width = padded_width(channels);
  const bool has_rows = keeps_rows(shape, axis, groups);
  const View x =
      arranged(given, axis, is_integer(given.format.type) ? Format{} : given.format, width);
  if (!y || !is_written_by(*y, axis, width) || !(has_rows || even_pitch(*y, axis))) {
    y = placement_.fresh(format, shape, axis, width);
  }
  View residual = finish.residual == kNone ? *y : expanded(view_of(finish.residual), shape);
  if (finish.residual != kNone &&
      !(has_rows && residual.format == format && has_runs(residual, axis, width))) {
    residual = arranged(residual, axis, format, width);
  }

  const int64_t pixels = shape.elements() / channels, count = groups > 0 ? shape[0] : pixels;
  const auto images = [&](const View& view) {
    const int64_t pitch = *even_pitch(view, axis);
    return ImageBatch{view.data,
                      8 * size_of(view.format.type),
                      {count, width, 1, pixels / count, 1},
                      {count > 1 ? pixels / count * pitch : 0, 1, 0, pitch}};
  };
  const Epilogue epilogue = float_epilogue(finish, in_order(channels, width));
  const auto results = [&](const View& view) {
    return has_rows ? images_of(view, 1, width) : images(view);
  };
  for_each_piece({images(x), results(*y), results(residual)}, 1, [&](const auto& pieces) {
    Standardization s{x.format.type, format.type,         pieces[0],    epilogue,
                      channels,      std::max(groups, 1), norm.measure, norm.epsilon};
    s.epilogue.y = pieces[1], s.columns = Divisor(pieces[1].w);
    s.down = reflections[0], s.across = reflections[1];
    if (finish.residual != kNone) s.epilogue.residual = pieces[2];
    const int64_t floats =
        cuda::NormLayout(s, graph_.job.queue.device).scratch_bytes(s.x) / sizeof(float);
    if (floats > 0 && !s.has_rows())
      s.scratch = placement_.fresh(Format{}, {floats}, 0, floats).data;
    add(s);
  });
  return *y;
}

}  // namespace convpack::plan

// Shifts, pools, batch norms and resamplings, and what all cores share.
#include "kernels/plan/builder.h"

namespace convpack::plan {
namespace {

using namespace steps;

const Format kFloats;

ImageBatch swapped(ImageBatch batch, Axis first, Axis second) {
  std::swap(batch.sizes[first], batch.sizes[second]);
  std::swap(batch.strides[first], batch.strides[second]);
  return batch;
}

}  // namespace

ImageBatch merged(ImageBatch batch, Axis outer, Axis inner) {
  if (batch.sizes[inner] == 1) batch.strides[inner] = batch.strides[outer];
  batch.sizes[inner] *= std::exchange(batch.sizes[outer], 1);
  batch.strides[outer] = 0;
  return batch;
}

ImageBatch planes_as_images(const ImageBatch& batch) {
  return swapped(merged(batch, kN, kD), kN, kD);
}

ImageBatch planes_as_rows(const ImageBatch& batch) {
  return swapped(merged(batch, kH, kW), kH, kD);
}

// `core` writes its result in `format`: anywhere if `width` is 0, and otherwise channels-last with
// so many channels. The program follows, if there is one.
View Builder::build_core(int step, const Format& format, int axis, int64_t width,
                         const Core& core) {
  const Shape shape = graph_.job.shapes.of_core(step);
  const bool is_alone = graph_[step].program.empty() && format == graph_.format(step);
  std::optional<View> y;
  if (is_alone && width == 0) {
    y = placement_.room(step, axis);
  } else if (is_alone) {
    y = placement_.home(step, axis);
    if (y && !is_written_by(*y, axis, width)) y.reset();
  }
  if (!y)
    y = placement_.fresh(format, shape, axis, width > 0 ? width : shape.rank ? shape[axis] : 1);
  core(*y);
  return is_alone ? *y : build_program(step, y);
}

View Builder::build_shift(int step) {
  const ShiftAttributes& shift = *graph_[step].as<Shift>()->attributes;
  View x = view_of(graph_[step].x);
  const int channels = shift.channels();
  const Format format =
      is_integer(x.format.type) && size_of(x.format.type) > 1 ? kFloats : x.format;
  const int width = padded_width(channels);
  const bool is_planar = x.plain() && x.inner_axis() != 1 && x.format == format &&
                         placement_.inner_axis(step, kNone) == kNone;
  if (!is_planar) x = arranged(x, 1, format, width);

  const auto launch = [&](const View& y) {
    const int count = is_planar ? channels : width;
    for_each_piece(
        {images_of(x, 1, count), images_of(y, 1, count)}, shift.frames(), [&](const auto& images) {
          add(Shifting{format.type, images[0], images[1], shift.window(),
                       reordered(shift.bind(images[0]), channels, in_order(channels, count)),
                       format.zero});
        });
  };
  if (!is_planar) return build_core(step, format, 1, width, launch);
  return build_core(step, format, 3, 0, [&](const View& y) { unpadded(y, launch); });
}

// For a kernel that writes no padding.
void Builder::unpadded(const View& y, const Core& core) {
  if (y.spare == 0) return core(y);
  View elements = y;
  elements.spare = 0;
  core(elements);
  map(copying({Program::Operand::kNumber}), y.padding(), {});
}

void Builder::pool(const Pooling& kind, const ImageBatch& x, const Format& from,
                   const ImageBatch& y, const Format& to) {
  const bool is_plain =
      from == to &&
      (!is_integer(from.type) || (size_of(from.type) == 1 && kind.reduction == Reduction::kMax));
  for_each_piece({x, y}, 1, [&](const auto& images) {
    if (is_plain) {
      add(Pooling{from.type, images[0], images[1], kind.window, kind.reduction,
                  kind.count_padding});
    } else {
      add(Requantizing{on_grid(images[0], from),
                       on_grid(images[1], to),
                       Requantizing::kPool,
                       {},
                       {},
                       kind.window,
                       kind.reduction,
                       kind.count_padding});
    }
  });
}

// Floats pool in their own type, and integers on their way from one grid to another.
Format Builder::pooled_format(int step, const Format& x) const {
  if (!is_integer(x.type)) return x;
  const Format& result = graph_.format(step);
  return graph_[step].program.empty() && (result.fills_type() || result == x) ? result : kFloats;
}

View Builder::build_pool(int step) {
  const Pool& own = *graph_[step].as<Pool>();
  const SlidingWindow& window = own.window;
  const auto bound = [&](int index, int64_t input) {
    WindowAxis axis = window.bound(index, input);
    if (own.counts_padding == 2)
      axis.pad_after = std::max<int64_t>(axis.pad_after, axis.span() - axis.pad_before - input);
    return axis;
  };
  View x = view_of(graph_[step].x);
  const int64_t width = padded_width(checked({"channels", x.shape[1]}, 1));
  const bool needs_floats =
      is_integer(x.format.type) && (window.is_dilated() || window.rank() == 3);
  x = arranged(x, 1, needs_floats ? kFloats : x.format, width);
  const ImageBatch from = images_of(x, 1, width);
  const Pooling flat{{},
                     {},
                     {},
                     {bound(1, from.sizes[kH]), bound(2, from.sizes[kW])},
                     own.reduction,
                     own.counts_padding > 0};
  return build_core(step, pooled_format(step, x.format), 1, width, [&](const View& y) {
    if (window.rank() < 3) return pool(flat, from, x.format, images_of(y, 1, width), y.format);
    // Each plane by itself, and then across the planes.
    Shape shape = y.shape;
    shape[2] = x.shape[2];
    const ImageBatch planes = images_of(placement_.fresh(x.format, shape, 1, width), 1, width);
    pool(flat, planes_as_images(from), x.format, planes_as_images(planes), x.format);
    Pooling deep = flat;
    deep.window = {bound(0, shape[2]), {}};
    const View result = placement_.fresh(y.format, y.shape, 1, width);
    const bool is_even = y.sliced(1, 0, 1)->spans.size() <= 1;
    pool(deep, planes_as_rows(planes), x.format,
         planes_as_rows(images_of(is_even ? y : result, 1, width)), y.format);
    if (!is_even) copy(result, y);
  });
}

View Builder::build_batch_norm(int step) {
  const View& given = view_of(graph_[step].x);
  const Format format = is_integer(given.format.type) ? kFloats : given.format;
  const int channels = checked({"channels", given.shape[1]}, 1), width = padded_width(channels);
  const View x = arranged(given, 1, format, width);
  std::optional<Finish> finish = match_finish(graph_, step, kNone, 1, Affine(channels));
  const bool is_whole = finish && can_write(format.type, *finish, graph_.format(step), graph_);
  if (!is_whole) finish = Finish{Affine(channels)};

  // The padding's variance is 0, so with an epsilon of 0 it would not stay finite.
  const View y = placement_.fresh(format, x.shape, 1, width);
  const auto whole_batch = [&](const View& view) {
    const ImageBatch batch = images_of(view, 1, channels);
    require(images_per_launch({batch}) >= batch.sizes[kN],
            "its batch takes more than the limit of ", kMaxElements, " elements");
    return batch.narrow();
  };
  Epilogue epilogue = float_epilogue(*finish, in_order(channels, channels));
  epilogue.y = whole_batch(y);
  if (finish->residual != kNone)
    epilogue.residual = whole_batch(plain(expanded(view_of(finish->residual), x.shape)));
  add(Normalization{format.type, whole_batch(x), epilogue, graph_[step].as<BatchNorm>()->epsilon});
  View result = y;
  result.spare = 0;
  return is_whole ? result : build_program(step, result);
}

View Builder::build_resampling(int step) {
  const Step& own = graph_[step];
  const Shapes& shapes = graph_.job.shapes;
  const Shape shape = shapes.of_core(step);
  View x = plain(view_of(own.x));
  const auto* pad = own.as<Pad>();
  std::vector<AxisSampler> samplers(shape.rank);
  for (int axis = 0; axis < shape.rank; ++axis) {
    AxisSampler& sampler = samplers[axis];
    if (const auto* resize = own.as<Resize>(); resize && shape != x.shape) {
      const float scale =
          resize->scales.empty() ? float(shape[axis]) / x.shape[axis] : resize->scales[axis];
      if (scale != 1 || shape[axis] != x.shape[axis])
        sampler = resize->sampler, sampler.scale = scale;
    } else if (pad) {
      const int64_t before = shapes.value(pad->pads[axis]),
                    after = shapes.value(pad->pads[shape.rank + axis]);
      const int64_t first = std::max<int64_t>(-before, 0);
      x = *x.sliced(axis, first, x.shape[axis] - first + std::min<int64_t>(after, 0));
      if (before > 0 || after > 0)
        sampler.sampling = pad->sampling, sampler.before = std::max<int64_t>(before, 0);
    } else if (const auto* roll = own.as<Roll>()) {
      sampler.before = roll->shifts[axis] % shape[axis];
      if (sampler.before != 0) sampler.sampling = Sampling::kWrap;
    } else if (const auto* gather = own.as<Gather>(); gather && gather->axis == axis) {
      sampler.sampling = Sampling::kListed;
      sampler.list = static_cast<const int*>(
          packer_.plain(step, gather->indices.data(), sizeof(int) * gather->indices.size()));
    }
    require(
        sampler.sampling == Sampling::kSame || std::max(x.shape[axis], shape[axis]) <= kMaxElements,
        "an axis is longer than the limit of ", kMaxElements);
    sampler.inputs = x.shape[axis], sampler.outputs = shape[axis];
  }
  const Format format = own.program.empty()         ? graph_.format(step)
                        : is_integer(x.format.type) ? kFloats
                                                    : x.format;
  const float fill = pad ? pad->fill : 0;
  return build_core(step, format, x.inner_axis(), 0, [&](const View& y) {
    x.is_empty() ? map(copying({Program::Operand::kNumber, 0, fill}), y, {})
                 : resample(x, y, samplers, fill);
  });
}

// The kernel has a batch, three axes that it samples, and one along which it takes runs.
void Builder::resample(const View& x, const View& y, std::vector<AxisSampler> samplers,
                       float fill) {
  const auto is_same = [&](int axis) { return samplers[axis].sampling == Sampling::kSame; };
  std::vector<int> sampled, others;
  for (int axis = y.shape.rank - 1; axis >= 0; --axis)
    (is_same(axis) ? others : sampled).push_back(axis);
  if (sampled.empty()) return copy(x, y);
  if (sampled.size() > 3) {
    Shape shape = x.shape;
    std::vector<AxisSampler> first(shape.rank);
    for (int axis : {sampled[0], sampled[1]})
      first[axis] = std::exchange(samplers[axis], {}), shape[axis] = y.shape[axis];
    const View between = placement_.fresh(kFloats, shape, shape.rank - 1, shape[shape.rank - 1]);
    resample(x, between, first, fill);
    return resample(between, y, samplers, fill);
  }

  int channels = kNone, batch = kNone;
  const auto take = [&](int wanted) {
    const auto found = std::find(others.begin(), others.end(), wanted);
    return found == others.end() ? kNone : (others.erase(found), wanted);
  };
  for (int wanted : {y.inner_axis(), x.inner_axis(), 1, others.empty() ? kNone : others[0]}) {
    if (channels == kNone) channels = take(wanted);
  }
  if (!others.empty()) batch = take(others.back());
  if (y.spare > 0 && y.inner_axis() != channels)
    return unpadded(y, [&](const View& inner) { resample(x, inner, samplers, fill); });
  sampled.insert(sampled.end(), others.begin(), others.end());
  std::sort(sampled.rbegin(), sampled.rend());
  sampled.resize(3, kNone);

  const auto batch_of = [&](const View& view) {
    const Tensor tensor = *view.plain();
    ImageBatch images{view.data, 8 * size_of(view.format.type)};
    for (const auto& [role, axis] : {std::pair{kN, batch},
                                     {kC, channels},
                                     {kW, sampled[0]},
                                     {kH, sampled[1]},
                                     {kD, sampled[2]}}) {
      if (axis == kNone) continue;
      images.sizes[role] = role == kC ? view.width(axis) : view.shape[axis];
      images.strides[role] = tensor.strides[axis];
    }
    if (channels != kNone && images.sizes[kC] > view.shape[channels]) images.strides[kC] = 1;
    return images;
  };
  for_each_piece({batch_of(y), batch_of(x)}, 1, [&](const std::vector<Volume>& images) {
    Resampling r{Resampling::strided(images[1], x.format),
                 Resampling::strided(images[0], y.format)};
    for (int i = 0; i < 3; ++i) {
      if (sampled[i] == kNone) continue;
      r.axes[i] = samplers[sampled[i]];
      r.axes[i].inputs = x.shape[sampled[i]], r.axes[i].outputs = y.shape[sampled[i]];
    }
    r.channels = channels == kNone ? 1 : y.shape[channels], r.padded_channels = images[0].c,
    r.fill = fill;
    r.arrange(images[0].n, images[1].c);
    add(r);
  });
}

}  // namespace convpack::plan

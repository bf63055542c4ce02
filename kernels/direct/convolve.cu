// The forward direction and the input's gradient, which is the transposed convolution.
#include <functional>

#include "kernels/direct/describe.h"
#include "kernels/direct/each_element.cuh"
#include "kernels/direct/table.h"
#include "kernels/families/kernels.h"
#include "kernels/launch.h"
#include "kernels/problem/phase.h"

namespace convpack::direct {
namespace {

// Some taps of the caller's weights, in the order in which a convolution meets them.
struct Filters {
  struct Taps {
    int count, stride;
  };

  Filters(const Array& weights, int groups)
      : data(static_cast<const char*>(weights.data)),
        element_bytes(size_of(weights.type)),
        group_stride((groups > 1) * (weights.n / groups) * weights.stride_n),
        filter_stride(weights.stride_n),
        channel_stride(weights.stride_c),
        taps{{weights.d, weights.stride_d},
             {weights.h, weights.stride_h},
             {weights.w, weights.stride_w}} {}

  void walk_back(int axis, int last, int count, int step) {
    data += int64_t{last} * taps[axis].stride * element_bytes;
    taps[axis] = {count, count > 1 ? -step * taps[axis].stride : 0};
  }

  const char* data;
  int element_bytes, group_stride, filter_stride, channel_stride;
  Taps taps[3];
};

// What the empty phases of a transposed convolution hold.
struct AddendAlone {
  CONVPACK_PORTABLE void operator()(Voxel voxel, int channel) const {
    result.store_one(voxel, channel, 0.0);
  }

  Result result;
};

// One call, which may take several launches. It pads the channels on both sides, since then the
// fastest kernels serve any count and any layout.
class Convolver {
 public:
  Convolver(Context& context, const Layer& layer, const Array& x, const Array& bias,
            const Result& result)
      : context_(context),
        layer_(layer),
        wanted_(result.y),
        result_(result),
        is_depthwise_(layer.groups > 1 && x.c == layer.groups && result.y.c == layer.groups),
        groups_(is_depthwise_ ? 1 : layer.groups),
        channels_(x.c / groups_),
        filters_(result.y.c / groups_) {
    const ChannelsLast outputs{groups_, round_up(filters_, kRunChannels)};
    x_ = ChannelsLast{groups_, padded_channels(layer, x, result.y, channels_)}.filled(context, x);
    result_.y = outputs.room_for(context, result.y);
    if (result.beta != 0) result_.addend = outputs.filled(context, result.addend);
    if (is_depthwise_) layer_.groups = x_.c;
    table_ = table_for(context, x_.type, result_, bias, groups_, filters_);
  }

  // `sums` may be null.
  void run_whole(const Filters& filters, double* sums) {
    Described described(layer_, x_, result_.y);
    Convolution& conv = described.conv;
    complete(conv, filters, result_.addend.stacked().value_or(Image{}));
    const Image& y = conv.epilogue.y;
    if (sums != nullptr && context_.queue && y.c == wanted_.c &&
        cuda::emits_moments(conv, *context_.queue)) {
      conv.epilogue.patch_moments = static_cast<Moments*>(
          context_.take(sizeof(Moments) * ceil_div(y.pixels(), kPatchRows) * y.c));
    }
    launch(conv, context_.queue);
    if (conv.epilogue.patch_moments != nullptr)
      channel_sums(context_, conv.epilogue.patch_moments, y.pixels(), y.c,
                   std::exchange(sums, nullptr));
    finish(sums);
  }

  // For a flat layer, as the forward direction has it.
  void run_phases(const Filters& filters, double* sums) {
    const WindowAxis h = layer_.window.h, w = layer_.window.w;
    std::vector<Phase> phases;
    for (int row = 0; row < std::min(h.stride, result_.y.h); ++row) {
      for (int column = 0; column < std::min(w.stride, result_.y.w); ++column)
        phases.push_back(
            {{h, (row + h.pad_before) % h.stride}, {w, (column + w.pad_before) % w.stride}});
    }
    if (result_.beta == 0 &&
        !std::all_of(phases.begin(), phases.end(), std::mem_fn(&Phase::has_taps)))
      context_.clear(result_.y.data, result_.y.elements() * size_of(x_.type));
    for (const Phase& phase : phases) run_phase(phase, filters);
    finish(sums);
  }

 private:
  void run_phase(const Phase& phase, Filters filters) {
    Result part = result_;
    static_cast<Image&>(part.y) = phase.part_of(result_.y, result_.y, x_.type);
    static_cast<Image&>(part.addend) = phase.part_of(result_.addend, result_.y, x_.type);
    if (!phase.has_taps()) {
      if (part.beta != 0) for_each_element(context_, part.y, AddendAlone{part});
      return;
    }
    filters.walk_back(1, phase.h.last_tap, phase.h.taps, phase.h.tap_step());
    filters.walk_back(2, phase.w.last_tap, phase.w.taps, phase.w.tap_step());
    const Layer layer{{{}, {phase.h.window(x_.h, part.y.h)}, {phase.w.window(x_.w, part.y.w)}},
                      layer_.groups};
    Described described(layer, x_, part.y);
    complete(described.conv, filters, part.addend);
    launch(described.conv, context_.queue);
  }

  void complete(Convolution& conv, const Filters& filters, const Image& addend) {
    conv.weights = packed(conv, filters);
    Epilogue& epilogue = conv.epilogue;
    epilogue.table = static_cast<const float*>(table_);
    if (result_.beta != 0) epilogue.residual = addend, epilogue.residual_place = Residual::kBefore;
    epilogue.residual_factor = result_.beta;
    epilogue.bytes.y_reciprocal = 1 / result_.scale, epilogue.bytes.peak = result_.peak;
  }

  const void* packed(const Convolution& conv, const Filters& filters) {
    const int channels = conv.group_channels(), rows = conv.epilogue.y.c;
    std::vector<CopyAxis> axes;
    if (is_depthwise_) {
      axes = {{rows, filters_, filters.group_stride, 1}};
    } else {
      axes = {{channels, channels_, filters.channel_stride, 1},
              {rows / groups_, filters_, filters.filter_stride, conv.filter_stride},
              {groups_, groups_, filters.group_stride, rows / groups_ * conv.filter_stride}};
    }
    for (int axis = 2, stride = is_depthwise_ ? rows : channels; axis >= 0;
         stride *= filters.taps[axis--].count)
      axes.push_back(
          {filters.taps[axis].count, filters.taps[axis].count, filters.taps[axis].stride, stride});
    const auto is_in_place = [](const CopyAxis& axis) {
      return axis.size == 1 || (axis.from == axis.to && axis.valid == axis.size);
    };
    const bool has_tail = !is_depthwise_ && conv.depth() < conv.filter_stride;
    if (!has_tail && is_aligned(filters.data, kVectorBytes) &&
        std::all_of(axes.begin(), axes.end(), is_in_place))
      return filters.data;
    const int64_t bytes = int64_t{rows} * conv.filter_stride * size_of(conv.type);
    void* weights = context_.take(bytes);
    if (has_tail) context_.clear(weights, bytes);
    copy(context_, conv.type, filters.data, weights, axes);
    return weights;
  }

  void finish(double* sums) {
    copy(context_, result_.y, wanted_, groups_);
    if (sums != nullptr) channel_sums(context_, wanted_, sums);
  }

  Context& context_;
  Layer layer_;
  Array x_, wanted_;
  Result result_;
  bool is_depthwise_;  // Then its channels are padded as one group.
  int groups_, channels_, filters_;
  const void* table_;
};

// A stride becomes zeros between the inputs, and such zeros become a stride.
SpacedAxis reversed(const SpacedAxis& axis) {
  return {{axis.size, axis.spacing, axis.dilation, axis.span() - 1 - axis.pad_before}, axis.stride};
}

bool is_empty(Context& context, const Array& y, double* sums) {
  if (y.n == 0 && sums != nullptr) channel_sums(context, y, sums);
  return y.n == 0;
}

}  // namespace

void convolve(Context& context, const Layer& layer, const Array& x, const Array& weights,
              const Array& bias, const Result& y, double* sums) {
  if (is_empty(context, y.y, sums)) return;
  Convolver(context, layer, x, bias, y).run_whole(Filters(weights, layer.groups), sums);
}

void input_gradient(Context& context, const Layer& layer, const Array& dy, const Array& weights,
                    const Result& dx, double* sums) {
  if (is_empty(context, dx.y, sums)) return;
  const auto& [d, h, w] = layer.window;
  Filters filters(weights, layer.groups);
  std::swap(filters.filter_stride, filters.channel_stride);
  if (is_flat(layer.window, dx.y, dy) && (h.stride > 1 || w.stride > 1))
    return Convolver(context, layer, dy, {}, dx).run_phases(filters, sums);
  for (int axis = 0; axis < 3; ++axis)
    filters.walk_back(axis, filters.taps[axis].count - 1, filters.taps[axis].count, 1);
  Convolver(context, {{reversed(d), reversed(h), reversed(w)}, layer.groups}, dy, {}, dx)
      .run_whole(filters, sums);
}

}  // namespace convpack::direct

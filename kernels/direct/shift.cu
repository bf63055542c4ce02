// Shift-conv in three directions. Where the fast loader cannot follow a shift, writing the shifted
// tensor out costs less than the loader that can follow any.
#include "kernels/direct/describe.h"
#include "kernels/direct/each_element.cuh"
#include "kernels/families/gemm_sm80/shift_runs.h"

namespace convpack::direct {
namespace {

// Of one run of channels, which share the lookup of their directions.
constexpr int kRows = 4;

template <class T, bool Backward>
struct MovedRuns {
  static constexpr int kWidth = kVectorWidth<T>;
  using Values = Run<T, kWidth>;

  CONVPACK_PORTABLE void operator()(Voxel at, int channel) const {
    const Image& target = Backward ? x : shifted;
    Values results[kRows];
    uint64_t indices = 0;
    CONVPACK_UNROLL
    for (int i = 0; i < kWidth; ++i) indices |= uint64_t{map.direction_index[channel + i]} << 8 * i;
    // Each turn takes all channels in the direction of the first that is left.
    for (int first = 0, end = 1; first < kWidth; first = end++) {
      const uint8_t index = indices >> 8 * first;
      while (end < kWidth && uint8_t(indices >> 8 * end) == index) ++end;
      const Direction direction = map.directions[index];
      CONVPACK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const int h = at.h * kRows + row;
        const Pixel pixel{at.n, h < target.h ? h : 0, at.w};
        const Values moved =
            Backward ? gradient(pixel, channel, direction) : read(pixel, channel, direction);
        if (first == 0) {
          results[row] = moved;
          continue;
        }
        CONVPACK_UNROLL
        for (int i = 1; i < kWidth; ++i) {
          if (i >= first) results[row].element[i] = moved.element[i];
        }
      }
    }
    CONVPACK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (at.h * kRows + row < target.h)
        results[row].store(target.at<T>({at.n, at.h * kRows + row, at.w}, channel));
    }
  }

  CONVPACK_PORTABLE Values read(Pixel output, int channel, Direction direction) const {
    const Pixel origin{output.n, output.h * stride_h.value(), output.w * stride_w.value()};
    const ShiftMap::Source source = map.source(x, map.place(origin), direction);
    return Values::load_or_zero(x.at<const T>(origin, channel) + x.offset(source.step),
                                source.exists);
  }

  // The sum over the outputs that read this input. They lie a whole step back, or at a border, a
  // step back in time alone or none.
  CONVPACK_PORTABLE Values gradient(Pixel input, int channel, Direction direction) const {
    const ShiftMap::Place place = map.place(input);
    Pixel step{direction.t, direction.y, direction.x};
    if (map.border == Border::kWrap) {
      step = {-map.wrapped(place.frame, -step.n, map.frames.value()),
              -map.wrapped(place.h, -step.h, x.h), -map.wrapped(place.w, -step.w, x.w)};
    }
    const auto from = [&](Pixel back) {
      const ShiftMap::Place origin{place.frame - back.n, place.h - back.h, place.w - back.w};
      bool reads_it = map.is_inside(x, origin, {});
      if (map.border == Border::kKeep || map.border == Border::kRing) {
        const Pixel taken = map.source(x, origin, direction).step;
        reads_it &= taken.n == back.n && taken.h == back.h && taken.w == back.w;
      }
      const auto h = stride_h.divide(origin.h), w = stride_w.divide(origin.w);
      reads_it &= (h.remainder | w.remainder) == 0 && shifted.contains(h.quotient, w.quotient);
      const Pixel output = reads_it ? Pixel{input.n - back.n, h.quotient, w.quotient} : Pixel{};
      return Values::load_or_zero(shifted.at<const T>(output, channel), reads_it);
    };
    Values total = from(step);
    const bool is_ring = map.border == Border::kRing;
    if (is_ring ? step.h | step.w : map.border == Border::kKeep && (step.n | step.h | step.w)) {
      const Values other = from({is_ring ? step.n : 0, 0, 0});
      CONVPACK_UNROLL
      for (int i = 0; i < kWidth; ++i)
        total.element[i] = RealOf<T>(total.element[i]) + RealOf<T>(other.element[i]);
    }
    return total;
  }

  Image x, shifted;
  Divisor stride_h, stride_w;
  ShiftMap map;
};

// Both are channels-last, in whole runs.
template <bool Backward>
void move(const Context& context, const Layer& layer, const Array& x, const Array& shifted) {
  Volume threads = Backward ? x : shifted;
  threads.h = ceil_div(threads.h, kRows);
  with_real_type(x.type, [&](auto element) {
    using Moved = MovedRuns<decltype(element), Backward>;
    for_each_element(context, threads,
                     Moved{x, shifted, Divisor(layer.window.h.stride),
                           Divisor(layer.window.w.stride), std::get<ShiftMap>(*layer.shift)},
                     Moved::kWidth);
  });
}

ChannelsLast in_runs(const Array& x) { return {1, round_up(x.c, kRunChannels)}; }

// Channels-last scratch memory, with the channels of x and the pixels of y.
Array room_for_shifted(Context& context, const Array& x, const Array& y) {
  return in_runs(x).room_for(context, {{{nullptr, y.n, x.c, y.h, y.w}}, x.type});
}

Array without_padding(Array array, int channels) {
  array.c = channels;
  return array;
}

// Calls `use(layer, x)`, with the shift in the one or in the other.
template <class Use>
void with_shift_applied(Context& context, const Layer& layer, const Array& x, const Array& y,
                        const Use& use) {
  const Array input = in_runs(x).filled(context, x);
  if (context.queue && input.c == x.c && x.n > 0) {
    Convolution conv{x.type, input};
    conv.variation = layer.shift;
    if (cuda::warp_path(conv, *context.queue) == cuda::ConvPath::kShift) return use(layer, input);
  }
  const Array shifted = room_for_shifted(context, x, y);
  move<false>(context, layer, input, shifted);
  use(Layer{}, without_padding(shifted, x.c));
}

}  // namespace

void shift_convolve(Context& context, const Layer& layer, const Array& x, const Array& weights,
                    const Array& bias, const Array& y) {
  with_shift_applied(context, layer, x, y, [&](const Layer& rest, const Array& input) {
    convolve(context, rest, input, weights, bias, {y}, nullptr);
  });
}

void shift_input_gradient(Context& context, const Layer& layer, const Array& dy,
                          const Array& weights, const Array& dx) {
  const Array shifted = room_for_shifted(context, dx, dy), room = in_runs(dx).room_for(context, dx);
  input_gradient(context, {}, dy, weights, {without_padding(shifted, dx.c)}, nullptr);
  move<true>(context, layer, room, shifted);
  copy(context, room, dx);
}

void shift_weight_gradient(Context& context, const Layer& layer, const Array& x, const Array& dy,
                           const Result& dw) {
  with_shift_applied(context, layer, x, dy, [&](const Layer& rest, const Array& input) {
    weight_gradient(context, rest, input, dy, dw);
  });
}

}  // namespace convpack::direct

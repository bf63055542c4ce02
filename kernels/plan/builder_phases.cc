// Layers that enlarge their images. Each phase of the result is a convolution of its own.
#include "kernels/plan/product_builder.h"
#include "kernels/problem/phase.h"

namespace convpack::plan {
namespace {

ImageBatch part_of(ImageBatch batch, const Phase& phase) {
  for (const auto& [role, own] : {std::pair{kH, phase.h}, {kW, phase.w}}) {
    batch = batch.slice(role, own.first_output, own.outputs(batch.sizes[role]));
    batch.strides[role] *= own.axis.stride;
  }
  return batch;
}

}  // namespace

void Builder::ProductBuilder::add_transposed() {
  const SlidingWindow& window = product_.window;
  Filters filters = filters_of(layer_, channels_, filters_, groups_);
  if (window.rank() == 3) {
    // A stride becomes zeros between the inputs, and the taps run backwards.
    const auto reversed = [&](int index, Axis role) {
      const WindowAxis& axis = window.declared(index);
      WindowAxis own{axis.size, 1, axis.dilation, axis.span() - 1 - axis.pad_before};
      own.pad_after = own.inputs_for(y_.sizes[role]) - own.pad_before -
                      ((x_.sizes[role] - 1) * axis.stride + 1);
      return own;
    };
    std::reverse(filters.taps.begin(), filters.taps.end());
    Convolution conv = described(filters);
    conv.window = {reversed(1, kH), reversed(2, kW)};
    const auto spacing = [&](int index) { return Divisor(window.declared(index).stride); };
    return add_volume(conv, {reversed(0, kD), 0, 0, {}, true, spacing(0), spacing(1), spacing(2)});
  }

  const WindowAxis h = window.declared(1), w = window.declared(2);
  const ImageBatch y = y_, residual = residual_;
  for (int number = 0; number < h.stride * w.stride; ++number) {
    Phase phase{{h, number / w.stride}, {w, number % w.stride}};
    if (phase.h.outputs(y.sizes[kH]) == 0 || phase.w.outputs(y.sizes[kW]) == 0) continue;
    if (!phase.has_taps()) phase.h.taps = phase.w.taps = 0;
    filters.taps.assign(!phase.has_taps(), kNone);
    for (int tap = 0; tap < phase.h.taps * phase.w.taps; ++tap) {
      filters.taps.push_back((phase.h.last_tap - tap / phase.w.taps * phase.h.tap_step()) * w.size +
                             phase.w.last_tap - tap % phase.w.taps * phase.w.tap_step());
    }
    y_ = part_of(y, phase), residual_ = part_of(residual, phase);
    Convolution conv = described(filters);
    conv.window = {phase.h.window(x_.sizes[kH], y_.sizes[kH]),
                   phase.w.window(x_.sizes[kW], y_.sizes[kW])};
    add(conv);
  }
}

void Builder::ProductBuilder::add_upsampled() {
  const ImageBatch y = y_;
  for (int number = 0; number < 4; ++number) {
    const int down = number / 2, across = number % 2;
    Filters filters = filters_of(layer_, channels_, filters_, 1);
    filters.taps = in_order(4, 4);
    // The middle tap meets the same input as the one after it, or in odd places before it.
    const auto source = [](int tap, int phase) { return (tap + 1 - phase) / 2; };
    for (int tap = 0; tap < 9; ++tap) {
      Addend& addend = filters.addends.emplace_back(Addend{layer_.step, std::vector(4, kNone)});
      addend.taps[2 * source(tap / 3, down) + source(tap % 3, across)] = tap;
    }
    y_ = y.slice(kH, down, x_.sizes[kH]).slice(kW, across, x_.sizes[kW]);
    y_.strides[kH] *= 2, y_.strides[kW] *= 2;
    Convolution conv = described(filters);
    conv.window = {{2, 1, 1, 1 - down, down}, {2, 1, 1, 1 - across, across}};
    add(conv);
  }
}

// A row of a square is adjacent in memory, and so is written as one pixel.
void Builder::ProductBuilder::add_shuffled() {
  const auto [size, channel_step, pixel_step] = *layer_.blocks;
  const ImageBatch y = y_;
  const int channels = y.sizes[kC];
  for (int row = 0; row < size; ++row) {
    filters_.clear();
    for (int i = 0; i < size * channels; ++i)
      filters_.push_back((row * size + i / channels) * pixel_step + i % channels * channel_step);
    y_ = y.slice(kH, row, y.sizes[kH] / size).slice(kW, 0, y.sizes[kW] / size);
    y_.sizes[kC] *= size, y_.strides[kH] *= size, y_.strides[kW] *= size;
    Convolution conv = described(filters_of(layer_, channels_, filters_, 1));
    conv.window = window_of(layer_, x_);
    add(conv);
  }
}

}  // namespace convpack::plan

// A transposed convolution falls apart into phases, one for each position of an output pixel
// within the stride. Each is a plain convolution with only the taps that reach it, so no zeros
// are multiplied, and it writes every stride-th pixel.
#include <numeric>

#include "kernels/contract/epilogue_attributes.h"
#include "kernels/contract/filter_attributes.h"
#include "kernels/contract/window_attributes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/operators/operators.h"

namespace convpack {
namespace {

constexpr int kMaxPhases = 1 << 12;

// The outputs `o` with `(o + pad_before) % stride == phase`, along one axis.
struct AxisPhase {
  AxisPhase(const WindowAxis& axis, int phase)
      : axis(axis),
        first_output(((phase - axis.pad_before) % axis.stride + axis.stride) % axis.stride) {
    for (int tap = 0; tap < axis.size; ++tap) {
      if (tap * axis.dilation % axis.stride == phase) ++taps, last_tap = tap;
    }
  }

  int outputs(int all) const { return ceil_div(std::max(all - first_output, 0), axis.stride); }

  // The taps run backwards over the input. With none, one tap beyond the image reads zeros.
  WindowAxis window(int inputs, int outputs) const {
    if (taps == 0) return {1, 1, 1, -inputs, inputs + outputs};
    const int start = (first_output + axis.pad_before - last_tap * axis.dilation) / axis.stride;
    WindowAxis plain{taps, 1, axis.dilation / std::gcd(axis.stride, axis.dilation), -start};
    plain.pad_after = std::max(0, start + outputs - 1 + plain.span() - inputs);
    return plain;
  }

  WindowAxis axis;
  int first_output, taps = 0, last_tap = 0;
};

struct Phase {
  Image part_of(Image image, int outputs_h, int outputs_w, DataType type) const {
    const Pixel first{0, h.first_output, w.first_output};
    image.data = static_cast<char*>(image.data) + int64_t{image.offset(first)} * size_of(type);
    image.h = outputs_h;
    image.w = outputs_w;
    image.stride_h *= outputs_h > 1 ? h.axis.stride : 0;
    image.stride_w *= outputs_w > 1 ? w.axis.stride : 0;
    return image;
  }

  AxisPhase h, w;
  int64_t weights_start;
};

class ConvTransposeBiasAct final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    filters_.visit(visit);
    window_.visit(visit);
    visit_each(visit, output_padding_);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    filters_.check(signature);
    window_.check_transposed(spatial_rank, checked(output_padding_, spatial_rank, 0), signature);
    const auto& [h, w] = window_.declared();
    require(int64_t{h.stride} * w.stride <= kMaxPhases, "the strides give more than ", kMaxPhases,
            " phases");

    phases_.clear();
    packed_length_ = 0;
    for (int row = 0; row < h.stride; ++row) {
      for (int column = 0; column < w.stride; ++column) {
        Phase phase{{h, row}, {w, column}, packed_length_};
        const int taps = phase.h.taps * phase.w.taps;
        if (taps == 0) phase.h.taps = phase.w.taps = phase.weights_start = 0;
        phases_.push_back(phase);
        packed_length_ += filters_.packed_length(taps);
      }
    }
    signature.constants.push_back({"weights", filters_.packed_shape(packed_length_)});
    epilogue_.check(spatial_rank, filters_.filters(), signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Image& x = operands.x;
    const int64_t unit = (filters_.depthwise() ? filters_.filters() : 1) * size_of(operands.type);
    for (const Phase& phase : phases_) {
      const int height = phase.h.outputs(operands.y.h), width = phase.w.outputs(operands.y.w);
      if (height == 0 || width == 0) continue;
      Epilogue epilogue = epilogue_.bind(operands);
      epilogue.y = phase.part_of(epilogue.y, height, width, operands.type);
      epilogue.residual = phase.part_of(epilogue.residual, height, width, operands.type);
      const Convolution conv{
          operands.type,
          x,
          static_cast<const char*>(operands.constant(0)) + phase.weights_start * unit,
          static_cast<int>(packed_length_),
          {phase.h.window(x.h, height), phase.w.window(x.w, width)},
          filters_.groups(),
          epilogue};
      queue ? cuda::convolve(conv, *queue) : cpu::convolve(conv);
    }
  }

  FilterAttributes filters_;
  WindowAttributes window_;
  IntsAttribute output_padding_{"output_padding"};
  EpilogueAttributes epilogue_;

  std::vector<Phase> phases_;
  int64_t packed_length_ = 0;
};

}  // namespace

OperatorType conv_transpose_bias_act_type() {
  return {"ConvTransposeBiasAct", convolution_inputs(), make_operator<ConvTransposeBiasAct>};
}

}  // namespace convpack

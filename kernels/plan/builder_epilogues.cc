// From a finish to the epilogue that kernels read.
#include "kernels/plan/builder.h"

namespace convpack::plan {
namespace {

// Spares the kernels two steps for each result. Added before the rounding, an odd zero point would
// turn ties to odd. Counted from the top it is even, and a lookup can be read from there as well.
void move_zero_point_to_bias(Finish& finish, Format& format) {
  constexpr int kSteps = 255;
  int zero = format.zero - format.lowest;
  const bool mirrors = zero % 2 == 1;
  if (format.highest - format.lowest != kSteps || finish.activation != Activation::kIdentity ||
      finish.inner || (mirrors && (!finish.lookup || finish.residual != kNone))) {
    return;
  }
  if (mirrors) {
    zero = kSteps - zero;
    std::reverse(finish.lookup->bytes.begin(), finish.lookup->bytes.end());
    for (Row* row : {&finish.before.scale, &finish.before.bias}) {
      for (double& number : *row) number = -number;
    }
  }
  for (double& bias : finish.before.bias) bias += double{format.scale} * zero;
  format.zero = format.lowest;
}

}  // namespace

Epilogue Builder::float_epilogue(const Finish& finish, const ChannelOrder& order) const {
  Epilogue epilogue;
  epilogue.table = packer_.table({&finish.before, finish.after ? &*finish.after : nullptr}, order);
  epilogue.activation = finish.compiled();
  epilogue.residual_place = finish.place;
  epilogue.post_affine = finish.after.has_value();
  if (finish.after_is_slopes) epilogue.post_limit = 0;
  return epilogue;
}

Epilogue Builder::integer_epilogue(const Layer& layer, const Filters& filters,
                                   const Format& stored) const {
  Finish finish = layer.finish;
  Format format = finish.lookup ? finish.lookup->from : stored;
  if (size_of(layer.type) == 1) move_zero_point_to_bias(finish, format);
  const int lowest = lowest_of(layer.type);
  const Format residual = finish.residual != kNone ? graph_.format(finish.residual) : Format{};
  Epilogue epilogue;
  Requantization& q = epilogue.bytes;
  // The output's scale moves into what comes before it where it can, which saves the kernels a
  // step.
  const bool commutes = finish.activation <= Activation::kRelu;
  const float moved = commutes ? format.scale : 1;
  epilogue.table =
      packer_.table({&finish.before}, filters.filters, finish.inner ? finish.inner->scale : moved);
  epilogue.activation = finish.compiled();
  // The stores saturate.
  if (finish.activation == Activation::kRelu && finish.place != Residual::kAfter &&
      is_integer(format.type) && format.zero == format.lowest)
    epilogue.activation = {};
  if (!format.fills_type()) {
    float low = (format.lowest - format.zero) * (format.scale / moved);
    float high = (format.highest - format.zero) * (format.scale / moved);
    if (finish.activation == Activation::kRelu) low = std::max(low, 0.f);
    if (finish.activation == Activation::kClip) {
      const auto within = [low, high](float bound) { return std::clamp(bound, low, high); };
      std::tie(low, high) = std::pair{within(finish.alpha), within(finish.beta)};
    }
    epilogue.activation = {Activation::kClip, low, high};
  }
  epilogue.residual_place = finish.place;
  q.bias = packer_.integer_bias(filters, layer.operand.zero);
  q.sign_bit = -lowest, q.x_zero_point = layer.operand.zero;
  if (const auto& inner = finish.inner) {
    q.inner_scale = inner->scale / moved;
    q.inner_min = inner->lowest - inner->zero, q.inner_max = inner->highest - inner->zero;
  }
  if (const auto& gate = finish.gate) {
    q.gate_scale = gate->scale, q.gate_reciprocal = 1 / gate->scale;
    q.gate_min = gate->lowest - gate->zero, q.gate_max = gate->highest - gate->zero;
  }
  q.residual_scale = residual.scale / moved, q.y_reciprocal = moved / format.scale;
  q.residual_zero = kRounder + (residual.zero - lowest);
  q.y_zero = kRounder - (format.zero - lowest);
  if (finish.lookup) q.lookup = packer_.lookup(*finish.lookup);
  q.writes_floats = !is_integer(format.type);
  return epilogue;
}

}  // namespace convpack::plan

#include "kernels/operators/opset1/image_operator.h"

#include <functional>

namespace convpack {
namespace {

Shape as_shape(const Sizes& sizes) {
  return {sizes[kN], sizes[kC], sizes[kD] * sizes[kH], sizes[kW]};
}

void require_indexable(const char* what, const Sizes& sizes) {
  const double elements = static_cast<double>(sizes[kC]) * sizes[kD] * sizes[kH] * sizes[kW];
  require(elements <= kMaxElements, "one image of ", what, " (NCHW ", as_shape(sizes),
          ") holds more than the limit of ", kMaxElements, " elements");
}

// Calls `function(y, residual)` for each part of the output that has the result's sizes. There is
// more than one only where the result has one element on an axis and the residual has several.
template <class Function>
void for_each_repeat(const Sizes& result, const ImageBatch& y, const ImageBatch& residual,
                     const Function& function) {
  for (Axis axis : kAllAxes) {
    if (result[axis] == y.sizes[axis]) continue;
    for (int64_t i = 0; i < y.sizes[axis]; ++i) {
      for_each_repeat(result, y.slice(axis, i, 1), residual.slice(axis, i, 1), function);
    }
    return;
  }
  function(y, residual);
}

}  // namespace

void ImageOperator::visit_attributes(AttributeVisitor& visit) {
  visit_each(visit, x_layout_attribute_, y_layout_attribute_);
  visit_own_attributes(visit);
}

void ImageOperator::prepare(const steps::Weights&) {
  x_layout_ = Layout(x_layout_attribute_);
  y_layout_ = Layout(y_layout_attribute_);
  const int rank = x_layout_.spatial_rank();
  require(rank < 3 || takes_volumes(), "attribute '", x_layout_attribute_.name,
          "' has too many axes for this operator");
  signature_ = check_attributes(rank);
  require(y_layout_.spatial_rank() == rank ||
              (signature_.drops_spatial_axes && y_layout_.spatial_rank() == 0),
          "attributes '", x_layout_attribute_.name, "' and '", y_layout_attribute_.name,
          "' name different axes");
  require(!signature_.needs_runs || x_layout_.is_nhwc(), "attribute 'x_layout' must be NHWC");
  require(!signature_.writes_runs ||
              (y_layout_.is_nhwc() && signature_.residual.value_or(y_layout_).is_nhwc()),
          "the output and the residual must be NHWC");
  for (const ConstantInput& constant : signature_.constants) {
    require_indexable(constant.name, {1, 1, constant.shape.dims[0], constant.shape.dims[1], 1});
  }
}

Sizes ImageOperator::result_sizes(const Sizes& x) const {
  Sizes result;
  for (Axis axis : kAllAxes) result[axis] = signature_.extents[axis](x[axis]);
  return result;
}

int ImageOperator::input_count() const {
  return first_side_input() + static_cast<int>(signature_.side_inputs.size()) +
         signature_.residual.has_value();
}

std::vector<SymbolicShape> ImageOperator::output_shapes(
    const std::vector<SymbolicShape>& inputs) const {
  std::vector<Tensor> known;
  for (const SymbolicShape& shape : inputs) {
    if (std::all_of(shape.begin(), shape.end(), std::mem_fn(&Size::is_known)))
      known.push_back({nullptr, Shape::known(shape)});
  }
  if (known.size() == inputs.size()) return {output_shape(known).symbolic()};

  const auto size_at = [&](size_t input, size_t axis) {
    require(input < inputs.size() && axis < inputs[input].size(), "input ", input,
            " is missing, or has too few axes");
    return inputs[input][axis];
  };
  SymbolicShape y;
  for (int position = 0; position < y_layout_.spatial_rank() + 2; ++position) {
    const Axis axis = y_layout_.axis_at(position);
    Size& size =
        y.emplace_back(signature_.extents[axis].of(size_at(0, x_layout_.position_of(axis))));
    if (signature_.residual)
      size = largest(size, size_at(input_count() - 1, signature_.residual->position_of(axis)));
  }
  return {y};
}

bool ImageOperator::is_nchw(int position) const {
  if (position == 0) return x_layout_.is_nchw();
  if (position == input_count()) return y_layout_.is_nchw();
  return position == input_count() - 1 && signature_.residual && signature_.residual->is_nchw();
}

Shape ImageOperator::output_shape(const std::vector<Tensor>& inputs) const {
  require(static_cast<int>(inputs.size()) == input_count(), "it has ", inputs.size(),
          " inputs, but its attributes call for ", input_count());
  for (size_t i = 0; i < signature_.constants.size(); ++i) {
    const auto& [name, shape] = signature_.constants[i];
    require(inputs[1 + i].shape == shape, "input '", name, "' has shape ", inputs[1 + i].shape,
            ", but the attributes call for ", shape);
  }

  const Shape& x_shape = inputs[0].shape;
  const Sizes x = x_layout_.sizes("x", x_shape);
  require(x[kC] == signature_.channels.value_or(x[kC]), "input 'x' has shape ", x_shape, " with ",
          x[kC], " channels, but the attributes call for ", signature_.channels.value_or(0));
  require(x[kD] > 0 && x[kH] > 0 && x[kW] > 0, "input 'x' has shape ", x_shape,
          ": its images are empty");
  require_indexable("input 'x'", x);

  check_side_inputs(x, inputs);

  Sizes y = result_sizes(x);
  for (Axis axis : {kD, kH, kW}) {
    require(x[axis] >= signature_.extents[axis].smallest_input, "input 'x' has shape ", x_shape,
            ", which is smaller than the window");
  }
  require(x[kN] % signature_.frames == 0, "input 'x' has ", x[kN],
          " images, which are not whole clips of ", signature_.frames);
  if (signature_.residual) {
    const Sizes residual = signature_.residual->sizes("residual", inputs.back().shape);
    for (Axis axis : kAllAxes) {
      if (residual[axis] == y[axis] || residual[axis] == 1) continue;
      require(y[axis] == 1, "input 'residual' has shape ", inputs.back().shape,
              ", which does not broadcast with ", signature_.residual->shape(result_sizes(x)));
      y[axis] = residual[axis];
    }
  }
  require_indexable("the output", y);
  return y_layout_.shape(y);
}

void ImageOperator::check_side_inputs(const Sizes& x, const std::vector<Tensor>& inputs) const {
  const Tensor* input = inputs.data() + first_side_input();
  for (const auto& [name, channels, size, strides] : signature_.side_inputs) {
    const Shape& shape = input++->shape;
    const Sizes own = x_layout_.sizes(name, shape);
    const Sizes read{own[kN], own[kC], ceil_div<int64_t>(own[kH], strides[0]),
                     ceil_div<int64_t>(own[kW], strides[1]), own[kD]};
    const bool is_one_pixel = size == SideInput::kOnePixel;
    require(
        read == Sizes{x[kN], channels, is_one_pixel ? 1 : x[kH], is_one_pixel ? 1 : x[kW], x[kD]},
        "input '", name, "' has shape ", shape,
        ", which does not go with its attributes and an x of ", inputs[0].shape);
    require_indexable(name, own);
  }
}

void ImageOperator::check_runs(DataType type, const std::vector<Tensor>& inputs,
                               const Tensor& output) const {
  if (!signature_.needs_runs && !signature_.writes_runs) return;
  require(size_of(type) == 2, "it takes fp16 or bf16, and not fp32");
  const auto aligned = [](const Tensor& tensor) { return is_aligned(tensor.data, kVectorBytes); };
  require(std::all_of(inputs.begin() + !signature_.needs_runs, inputs.end(), aligned) &&
              aligned(output),
          "its tensors must be aligned to 16 bytes");
  if (signature_.writes_runs && signature_.residual) {
    require(inputs.back().shape.dims[3] == output.shape.dims[3], "input 'residual' has shape ",
            inputs.back().shape, ", but cannot broadcast along the channels in this operator");
  }
}

template <class Function>
void ImageOperator::for_each_piece(DataType type, const std::vector<Tensor>& inputs,
                                   const Tensor& output, const Function& function) const {
  const ImageBatch x = x_layout_.view(inputs[0], signature_.x_type.value_or(type));
  const ImageBatch whole_y = y_layout_.view(output, signature_.y_type.value_or(type));
  if (std::count(whole_y.sizes.begin(), whole_y.sizes.end(), 0) > 0) return;
  const ImageBatch whole_residual =
      signature_.residual ? signature_.residual->view(inputs.back(), type) : ImageBatch{};
  check_runs(type, inputs, output);
  std::vector<ImageBatch> sides;
  for (size_t i = 0; i < signature_.side_inputs.size(); ++i) {
    sides.push_back(x_layout_.view(inputs[first_side_input() + i], type));
  }

  const auto cut_batch = [&](const ImageBatch& y, const ImageBatch& residual) {
    std::vector<ImageBatch> all{x, y, residual};
    all.insert(all.end(), sides.begin(), sides.end());
    const int64_t step = images_per_launch(all, signature_.frames);
    require(step >= y.sizes[kN] || !signature_.needs_whole_batch,
            "its batch holds more than the limit of ", kMaxElements, " elements");
    for (int64_t first = 0; first < y.sizes[kN]; first += step) {
      const int64_t count = std::min(step, y.sizes[kN] - first);
      const auto piece = [&](const ImageBatch& all) {
        return all.slice(kN, first, count).narrow();
      };
      Operands operands{type, piece(x), piece(y), piece(residual), inputs};
      for (const ImageBatch& side : sides) operands.side_inputs.push_back(piece(side));
      require(bits_of(signature_.y_type.value_or(type)) > 4 ||
                  (operands.y.stride_c == 1 && operands.y.c % 2 == 0),
              "a result of four bits must be channels-last, with an even count of channels");
      function(operands);
    }
  };
  for_each_repeat(result_sizes(x.sizes), whole_y, whole_residual, cut_batch);
}

void ImageOperator::run(DataType type, const std::vector<Tensor>& inputs, Host& host,
                        const cuda::Queue* queue) const {
  const Tensor output = host.output(0, output_shape(inputs));
  for_each_piece(type, inputs, output, [&](const Operands& piece) { launch(piece, queue); });
}

std::vector<int> ImageOperator::tactics(DataType type, const std::vector<Tensor>& inputs,
                                        const std::vector<Tensor>& outputs) const {
  std::vector<int> found;
  for_each_piece(type, inputs, outputs[0], [&](const Operands& piece) {
    if (found.empty()) found = tactics_for(piece);
  });
  return found;
}

}  // namespace convpack

#include "plugins/layer.h"

#include "kernels/problem/require.h"
#include "plugins/tensors.h"

namespace convpack::trt {
namespace {

bool takes(const OperatorType& type, ElementType element) {
  return type.is_region() ||
         std::count(type.types.begin(), type.types.end(), data_type(element)) > 0;
}

// TensorRT has no 16-bit integers.
ElementType type_of(InputSlot::Element element, ElementType own) {
  if (element == InputSlot::kFloat32) return ElementType::kFloat32;
  if (element == InputSlot::kWeights) return ElementType::kInt8;
  return element == InputSlot::kSums ? ElementType::kInt32 : own;
}

}  // namespace

Layer::Layer(const OperatorType& type, std::string layer_name, const FieldList& fields, Phase phase)
    : type_(type) {
  std::unique_ptr<Operator> op = type.create();
  OwnedWeights weights = read_fields(fields, phase, *op);
  shared_.reset(new Shared{std::move(layer_name), std::move(weights), std::move(op)});
}

Interface* Layer::capability(Capability which) noexcept {
  switch (which) {
    case Capability::kCore:
      return static_cast<CoreCapability*>(this);
    case Capability::kBuild:
      return static_cast<BuildCapability*>(this);
    case Capability::kRuntime:
      return static_cast<RuntimeCapability*>(this);
  }
  return nullptr;
}

Plugin* Layer::clone() noexcept {
  return or_else<Plugin*>(nullptr, type_.name, shared_->layer_name.c_str(), [&] {
    auto* copy = new Layer(*this);
    copy->scratch_.clear();
    return copy;
  });
}

int32_t Layer::output_types(ElementType* outputs, int32_t output_count, const ElementType* inputs,
                            int32_t input_count) const noexcept {
  return status_of([&] {
    require(output_count == this->output_count() && input_count == shared_->op->input_count(),
            "it has ", input_count, " inputs, but its fields call for ",
            shared_->op->input_count());
    if (!type_.is_region()) {
      require(takes(type_, inputs[type_.own_input()]), "input '",
              type_.inputs[type_.own_input()].name, "' is not ",
              takes(type_, ElementType::kInt8) ? "int8 or uint8" : "fp32, fp16 or bf16");
    }
    for (int i = 0; i < output_count; ++i)
      outputs[i] = type_at(input_count + i, inputs[type_.own_input()]);
  });
}

int32_t Layer::output_shapes(const ShapeExpression* inputs, int32_t input_count,
                             const ShapeExpression*, int32_t, ShapeExpression* outputs,
                             int32_t output_count, ExpressionBuilder& builder) noexcept {
  return status_of([&] {
    require(output_count == this->output_count(), "it has ", output_count, " outputs");
    express_shapes(*shared_->op, inputs, input_count, outputs, *builder.factory);
  });
}

// `position` counts the inputs, and then the outputs.
ElementType Layer::type_at(int position, ElementType own) const {
  if (const auto format = shared_->op->format(position)) return element_type(*format);
  return type_of(
      position < shared_->op->input_count() ? type_.inputs[position].element : type_.output, own);
}

bool Layer::is_supported(int position, const TensorDesc& tensor, ElementType like,
                         int input_count) const {
  if (input_count != shared_->op->input_count() || position >= input_count + output_count() ||
      !takes(type_, like) || tensor.type != type_at(position, like)) {
    return false;
  }
  if (tensor.format == Format::kLinear) return true;
  if (type_.is_region()) like = tensor.type;
  if (size_of(data_type(like).value_or(DataType::kUInt8)) == 1) return false;
  // No kernel writes the zeros with which TensorRT pads channels.
  const bool needs_padding =
      tensor.format == Format::kChannelsLastBy8 && tensor.dims.sizes[1] % 8 != 0;
  return tensor.format == channels_last_format(like) && shared_->op->is_nchw(position) &&
         !(position >= input_count && needs_padding);
}

bool Layer::supports_format(int32_t position, const DynamicDesc* tensors, int32_t input_count,
                            int32_t) noexcept {
  // The types of later tensors are not settled yet. An input before the own one is fp32 with any.
  const ElementType own =
      position < type_.own_input() ? ElementType::kInt8 : tensors[type_.own_input()].desc.type;
  return or_else(false, type_.name, shared_->layer_name.c_str(),
                 [&] { return is_supported(position, tensors[position].desc, own, input_count); });
}

Layer::Call Layer::bind(const TensorDesc* inputs, int count, const TensorDesc* outputs,
                        const void* const* input_data, void* const* output_data) const {
  Call call{};
  std::vector<SymbolicShape> shapes;
  for (int i = 0; i < count; ++i) {
    call.inputs.push_back(
        tensor_of(input_data ? input_data[i] : nullptr, inputs[i].dims, inputs[i].format));
    shapes.push_back(call.inputs.back().shape.symbolic());
  }
  shapes = shared_->op->output_shapes(shapes);
  for (int i = 0; i < output_count(); ++i) {
    const Tensor& y = call.outputs.emplace_back(
        tensor_of(output_data ? output_data[i] : nullptr, outputs[i].dims, outputs[i].format));
    require(y.shape == Shape::known(shapes[i]), "its output has shape ", y.shape, ", not ",
            shapes[i]);
  }
  const ElementType own = inputs[type_.own_input()].type;
  for (int i = 0; i < count + output_count(); ++i) {
    require(is_supported(i, i < count ? inputs[i] : outputs[i - count], own, count), "tensor ", i,
            " has a type or a format that was not agreed");
  }
  call.type = data_type(own).value_or(DataType::kUInt8);
  return call;
}

int32_t Layer::configure(const DynamicDesc* inputs, int32_t input_count, const DynamicDesc* outputs,
                         int32_t) noexcept {
  return status_of([&] {
    const auto at_optimum = [](const DynamicDesc& tensor) {
      TensorDesc desc = tensor.desc;
      for (int axis = 0; axis < desc.dims.rank; ++axis) {
        if (desc.dims.sizes[axis] < 0) desc.dims.sizes[axis] = tensor.optimal.sizes[axis];
      }
      return desc;
    };
    std::vector<TensorDesc> descs(input_count + output_count());
    const auto results = std::transform(inputs, inputs + input_count, descs.begin(), at_optimum);
    std::transform(outputs, outputs + output_count(), results, at_optimum);
    const Call call = bind(descs.data(), input_count, &*results);
    tactics_ = shared_->op->tactics(call.type, call.inputs, call.outputs);
  });
}

int32_t Layer::list_tactics(int32_t* tactics, int32_t count) noexcept {
  return status_of([&] {
    require(count == tactic_count(), "it was asked for ", count, " tactics, of ", tactic_count());
    std::copy(tactics_.begin(), tactics_.end(), tactics);
  });
}

int32_t Layer::set_tactic(int32_t tactic) noexcept {
  choice_.tactic = tactic;
  return 0;
}

int32_t Layer::on_shape_change(const TensorDesc* inputs, int32_t input_count,
                               const TensorDesc* outputs, int32_t) noexcept {
  return status_of([&] { bind(inputs, input_count, outputs); });
}

class Layer::Run final : public Host {
 public:
  Run(Layer& layer, const Call& call, const cuda::Device& device)
      : layer_(layer), call_(call), device_(device) {}

 private:
  Tensor output(int index, const Shape&) override { return call_.outputs[index]; }

  // It grows by half at least, so that all the earlier ones together stay within twice the last.
  void* scratch(int64_t bytes) override {
    std::vector<Memory>& all = layer_.scratch_;
    const int64_t held = all.empty() ? 0 : all.back().size();
    if (held < bytes) all.emplace_back(std::max(bytes, held * 3 / 2), &device_);
    return all.back().data();
  }

  const std::string& subject() const override { return layer_.shared_->layer_name; }

  Layer& layer_;
  const Call& call_;
  const cuda::Device& device_;
};

int32_t Layer::enqueue(const TensorDesc* input_descs, const TensorDesc* output_descs,
                       const void* const* inputs, void* const* outputs, void*,
                       CUstream_st* stream) noexcept {
  return status_of([&] {
    const Call call = bind(input_descs, shared_->op->input_count(), output_descs, inputs, outputs);
    const cuda::Queue queue{cuda::current_device(), stream, cuda::environment_allows_tf32(),
                            choice_};
    Run run(*this, call, queue.device);
    shared_->op->run(call.type, call.inputs, run, &queue);
  });
}

}  // namespace convpack::trt

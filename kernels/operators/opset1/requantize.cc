// What keeps a region in integers between its convolutions, and what starts and ends it.
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/requantization_attributes.h"
#include "kernels/operators/opset1/window_attributes.h"

namespace convpack {
namespace {

class Requantizer : public ImageOperator {
 protected:
  Requantizing bind(const Operands& operands) const {
    return {x_grid_.bind(operands.x, operands.type), y_grid_.bind(operands.y, operands.type)};
  }

  GridAttributes x_grid_{"x_scale", "x_zero_point"}, y_grid_{"y_scale", "y_zero_point"};

 private:
  virtual Requantizing describe(const Operands& operands) const = 0;

  void launch(const Operands& operands, const cuda::Queue* queue) const final {
    convpack::launch(describe(operands), queue);
  }
};

class Quantize final : public Requantizer {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, extra_channels_);
    y_grid_.visit(visit);
  }

  ImageSignature check_attributes(int) override {
    y_grid_.check();
    ImageSignature signature;
    signature.x_type = DataType::kFloat32;
    signature.extents[kC].offset = checked(extra_channels_, 0);
    // A runtime picks among an operator's types by those of its inputs.
    signature.constants = {{"sample", {1, 2}}};
    return signature;
  }

  Requantizing describe(const Operands& operands) const override {
    return {{operands.x, DataType::kFloat32}, y_grid_.bind(operands.y, operands.type)};
  }

  IntAttribute extra_channels_{"extra_channels"};
};

class Dequantize final : public Requantizer {
  void visit_own_attributes(AttributeVisitor& visit) override { x_grid_.visit(visit); }

  ImageSignature check_attributes(int) override {
    x_grid_.check();
    ImageSignature signature;
    signature.y_type = DataType::kFloat32;
    return signature;
  }

  Requantizing describe(const Operands& operands) const override {
    return {x_grid_.bind(operands.x, operands.type), {operands.y, DataType::kFloat32}};
  }
};

class IntegerElementwise final : public Requantizer {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, operation_attribute_, residual_layout_);
    activation_attributes_.visit(visit);
    for (GridAttributes* grid : {&x_grid_, &residual_grid_, &y_grid_}) grid->visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    x_grid_.check(), residual_grid_.check(), y_grid_.check();
    activation_ = activation_attributes_.check();
    operation_ = checked_choice<Requantizing::Operation>(operation_attribute_,
                                                         {{"none", Requantizing::kCopy},
                                                          {"add", Requantizing::kAdd},
                                                          {"multiply", Requantizing::kMultiply}});
    ImageSignature signature;
    if (operation_ != Requantizing::kCopy)
      signature.residual = checked_residual_layout(residual_layout_, spatial_rank);
    return signature;
  }

  Requantizing describe(const Operands& operands) const override {
    Requantizing r = bind(operands);
    r.operation = operation_, r.other = residual_grid_.bind(operands.residual, operands.type),
    r.activation = activation_;
    return r;
  }

  StringAttribute operation_attribute_{"operation"}, residual_layout_{"residual_layout"};
  ActivationAttributes activation_attributes_{"activation", "alpha", "beta"};
  GridAttributes residual_grid_{"residual_scale", "residual_zero_point"};
  Requantizing::Operation operation_ = Requantizing::kCopy;
  Activation activation_;
};

template <bool Global>
class IntegerPool final : public Requantizer {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, reduction_attribute_);
    x_grid_.visit(visit), y_grid_.visit(visit);
    if (Global) return;
    visit_each(visit, ceil_mode_, count_include_pad_);
    window_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    x_grid_.check(), y_grid_.check();
    reduction_ = checked_reduction(reduction_attribute_);
    ImageSignature signature;
    if (Global) {
      signature.extents[kH] = signature.extents[kW] = Extent::constant(1);
    } else {
      checked_flag(count_include_pad_);
      window_.check_undilated_pool(spatial_rank, checked_flag(ceil_mode_), signature);
    }
    return signature;
  }

  Requantizing describe(const Operands& operands) const override {
    Requantizing r = bind(operands);
    r.operation = r.kPool, r.reduction = reduction_, r.count_padding = count_include_pad_.value;
    r.window = Global ? Window{{operands.x.h}, {operands.x.w}} : window_.bind(operands);
    return r;
  }

  StringAttribute reduction_attribute_{"reduction"};
  IntAttribute ceil_mode_{"ceil_mode"}, count_include_pad_{"count_include_pad"};
  WindowAttributes window_;
  Reduction reduction_ = Reduction::kMax;
};

}  // namespace

OperatorType quantize_type() {
  return {
      "Quantize", {{"x", InputSlot::kFloat32}, {"sample"}}, make_operator<Quantize>, kIntegerTypes};
}

OperatorType dequantize_type() {
  return {"Dequantize", {{"x"}}, make_operator<Dequantize>, kIntegerTypes, InputSlot::kFloat32};
}

OperatorType integer_elementwise_type() {
  return {"IntegerElementwise",
          {{"x"}, kResidualSlot},
          make_operator<IntegerElementwise>,
          kIntegerTypes};
}

OperatorType integer_pool_type() {
  return {"IntegerPool", {{"x"}}, make_operator<IntegerPool<false>>, kIntegerTypes};
}

OperatorType integer_global_pool_type() {
  return {"IntegerGlobalPool", {{"x"}}, make_operator<IntegerPool<true>>, kIntegerTypes};
}

}  // namespace convpack

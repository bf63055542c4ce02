#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/window_attributes.h"

namespace convpack {
namespace {

class Pool : public ImageOperator {
 protected:
  void check_reduction() { reduction_ = checked_reduction(reduction_attribute_); }

  void pool(const Operands& operands, const Window& window, bool count_padding,
            const cuda::Queue* queue) const {
    const Pooling pooling{operands.type, operands.x, operands.y, window, reduction_, count_padding};
    convpack::launch(pooling, queue);
  }

  StringAttribute reduction_attribute_{"reduction"};

 private:
  Reduction reduction_ = Reduction::kMax;
};

class WindowPool final : public Pool {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, reduction_attribute_, ceil_mode_, count_include_pad_);
    window_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    check_reduction();
    checked_flag(count_include_pad_);
    ImageSignature signature;
    window_.check_pool(spatial_rank, checked_flag(ceil_mode_), signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    pool(operands, window_.bind(operands), count_include_pad_.value, queue);
  }

  IntAttribute ceil_mode_{"ceil_mode"}, count_include_pad_{"count_include_pad"};
  WindowAttributes window_;
};

class GlobalPool final : public Pool {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, reduction_attribute_);
  }

  ImageSignature check_attributes(int) override {
    check_reduction();
    ImageSignature signature;
    signature.extents[kH] = signature.extents[kW] = Extent::constant(1);
    signature.drops_spatial_axes = true;
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    pool(operands, Window{{operands.x.h}, {operands.x.w}}, /*count_padding=*/false, queue);
  }
};

class QuantizedMaxPool final : public Pool {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, ceil_mode_);
    window_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    window_.check_undilated_pool(spatial_rank, checked_flag(ceil_mode_), signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    pool(operands, window_.bind(operands), /*count_padding=*/false, queue);
  }

  IntAttribute ceil_mode_{"ceil_mode"};
  WindowAttributes window_;
};

}  // namespace

OperatorType quantized_max_pool_type() {
  return {"QuantizedMaxPool", {{"x"}}, make_operator<QuantizedMaxPool>, kByteTypes};
}

OperatorType window_pool_type() { return {"WindowPool", {{"x"}}, make_operator<WindowPool>}; }

OperatorType global_pool_type() { return {"GlobalPool", {{"x"}}, make_operator<GlobalPool>}; }

}  // namespace convpack

#pragma once

#include <cstdio>

#include "kernels/device/memory.h"
#include "plugins/fields.h"

namespace convpack::trt {

constexpr char kPluginVersion[] = "1";

// No exception may cross into TensorRT. Its logger's layout differs between releases, so the
// message goes to standard error.
template <class Result, class Function>
Result or_else(Result failure, const char* type, const char* layer, Function&& function) noexcept {
  try {
    return function();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "convpack: %s layer '%s': %s\n", type, layer, error.what());
    return failure;
  }
}

// Any operator as a TensorRT layer.
class Layer final : public Plugin, CoreCapability, BuildCapability, RuntimeCapability {
 public:
  Layer(const OperatorType& type, std::string layer_name, const FieldList& fields, Phase phase);

  Interface* capability(Capability which) noexcept override;
  Plugin* clone() noexcept override;

 private:
  const char* name() const noexcept override { return type_.name; }
  const char* version() const noexcept override { return kPluginVersion; }
  const char* name_space() const noexcept override { return kDomain; }

  int32_t configure(const DynamicDesc*, int32_t, const DynamicDesc*, int32_t) noexcept override;
  int32_t output_types(ElementType*, int32_t, const ElementType*, int32_t) const noexcept override;
  int32_t output_shapes(const ShapeExpression*, int32_t, const ShapeExpression*, int32_t,
                        ShapeExpression*, int32_t, ExpressionBuilder&) noexcept override;
  bool supports_format(int32_t, const DynamicDesc*, int32_t, int32_t) noexcept override;
  int32_t output_count() const noexcept override { return shared_->op->output_count(); }
  // A plan for a smaller shape can need more than one for the largest, so each context has its own.
  size_t workspace_bytes(const DynamicDesc*, int32_t, const DynamicDesc*,
                         int32_t) const noexcept override {
    return 0;
  }
  int32_t list_tactics(int32_t* tactics, int32_t count) noexcept override;
  int32_t tactic_count() noexcept override { return static_cast<int32_t>(tactics_.size()); }
  const char* timing_cache_id() noexcept override { return shared_->fingerprint.c_str(); }
  int32_t format_combination_limit() noexcept override { return 100; }
  const char* metadata() noexcept override { return nullptr; }

  int32_t set_tactic(int32_t tactic) noexcept override;
  int32_t on_shape_change(const TensorDesc*, int32_t, const TensorDesc*, int32_t) noexcept override;
  int32_t enqueue(const TensorDesc*, const TensorDesc*, const void* const*, void* const*, void*,
                  CUstream_st*) noexcept override;
  Plugin* attach_to_context(void*) noexcept override { return clone(); }
  const FieldList* fields_to_serialize() noexcept override { return &shared_->fields.list(); }

  // A checked call, as an operator takes it.
  struct Call {
    DataType type;
    std::vector<Tensor> inputs, outputs;
  };

  class Run;

  Call bind(const TensorDesc* inputs, int count, const TensorDesc* outputs,
            const void* const* input_data = nullptr, void* const* output_data = nullptr) const;
  ElementType type_at(int position, ElementType own) const;
  bool is_supported(int position, const TensorDesc& tensor, ElementType like,
                    int input_count) const;

  template <class Function>
  int32_t status_of(Function&& function) const noexcept {
    return or_else(1, type_.name, shared_->layer_name.c_str(), [&] { return function(), 0; });
  }

  // What never changes, and so serves all clones.
  struct Shared {
    std::string layer_name;
    OwnedWeights weights;
    std::unique_ptr<Operator> op;
    StoredFields fields{*op, weights};
    std::string fingerprint = fields.fingerprint();
  };

  const OperatorType& type_;
  std::shared_ptr<const Shared> shared_;
  std::vector<int> tactics_;
  std::vector<Memory> scratch_;  // The last is the largest. A captured graph may still use others.
  cuda::KernelChoice choice_ = cuda::KernelChoice::from_environment();
};

}  // namespace convpack::trt

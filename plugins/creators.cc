// Offers every operator to TensorRT.
#include "kernels/problem/require.h"
#include "plugins/layer.h"

namespace convpack::trt {
namespace {

class LayerCreator final : public Creator {
 public:
  explicit LayerCreator(const OperatorType& type) : type_(type) {
    const StoredFields blank(*type.create(), {});
    for (int i = 0; i < blank.list().count; ++i) {
      names_.push_back({blank.list().fields[i].name, nullptr, blank.list().fields[i].type, 0});
    }
    for (int bank = 0; type.is_region() && bank < steps::kBanks; ++bank)
      names_.push_back({steps::kBankNames[bank], nullptr, FieldType::kInt32, 0});
    list_ = {static_cast<int32_t>(names_.size()), names_.data()};
  }

  Plugin* create(const char* layer_name, const FieldList* fields, Phase phase) noexcept override {
    if (layer_name == nullptr) layer_name = "";
    return or_else<Plugin*>(nullptr, type_.name, layer_name, [&] {
      require(fields != nullptr, "its list of fields is missing");
      return new Layer(type_, layer_name, *fields, phase);
    });
  }

  const FieldList* field_names() noexcept override { return &list_; }
  const char* name() const noexcept override { return type_.name; }
  const char* version() const noexcept override { return kPluginVersion; }
  const char* name_space() const noexcept override { return kDomain; }

 private:
  const OperatorType& type_;
  std::vector<Field> names_;
  FieldList list_;
};

// TensorRT's registry keeps the pointers until the process ends, so they are never freed.
const std::vector<Creator*>& creators() {
  static const auto* const all = [] {
    auto* list = new std::vector<Creator*>;
    for (const OperatorType& type : operator_types()) list->push_back(new LayerCreator(type));
    return list;
  }();
  return *all;
}

}  // namespace
}  // namespace convpack::trt

extern "C" __attribute__((visibility("default"))) convpack::trt::Creator* const* getCreators(
    int32_t& count) noexcept {
  count = static_cast<int32_t>(convpack::trt::creators().size());
  return convpack::trt::creators().data();
}

extern "C" __attribute__((visibility("default"))) void setLoggerFinder(void*) noexcept {}

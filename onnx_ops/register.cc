// Offers every operator to ONNX Runtime, in each element type, for the CUDA and CPU providers.
#include <cstdio>
#include <deque>
#include <mutex>

#include "kernels/device/driver.h"
#include "onnx_ops/node_kernel.h"

namespace convpack::ort {
namespace {

// ONNX Runtime 1.26 and older tell functions apart only by name, so each region of a model has one.
constexpr int kRegionNames = 256;

ONNXTensorElementDataType slot_type(InputSlot::Element element, DataType own) {
  const bool is_wide = bits_of(own) == 16;
  if (element == InputSlot::kSums)
    return is_wide ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
  if (element == InputSlot::kWeights) own = is_wide ? DataType::kInt16 : DataType::kInt8;
  if (element == InputSlot::kFloat32) own = DataType::kFloat32;
  return onnx_type(Format{own});
}

class CustomOp : public OrtCustomOp {
 public:
  CustomOp(const OperatorType& type, std::string name, DataType element, bool on_gpu)
      : OrtCustomOp{}, type_(type), name_(std::move(name)), element_(element), on_gpu_(on_gpu) {
    version = kApiVersion;
    type.is_region() ? describe_region() : describe_signature();
    GetName = [](const OrtCustomOp* op) { return of(op).name_.c_str(); };
    GetExecutionProviderType = [](const OrtCustomOp* op) -> const char* {
      return of(op).on_gpu_ ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info,
                        void** result) {
      auto kernel = std::make_unique<NodeKernel>(*api, of(op).type_, of(op).name_.c_str(),
                                                 of(op).element_, of(op).on_gpu_);
      OrtStatus* status = kernel->configure(info);
      *result = status == nullptr ? kernel.release() : nullptr;
      return status;
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return static_cast<const NodeKernel*>(kernel)->compute(context);
    };
    KernelDestroy = [](void* kernel) { delete static_cast<NodeKernel*>(kernel); };
  }

 private:
  static const CustomOp& of(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

  // Its weights stay on the host, so that only their packed copy takes GPU memory.
  void describe_region() {
    GetInputTypeCount = [](const OrtCustomOp*) -> size_t { return steps::kBanks + 1; };
    GetInputType = [](const OrtCustomOp*, size_t index) {
      return index < steps::kBanks ? onnx_type(Format{steps::kBankTypes[index]})
                                   : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetInputCharacteristic = [](const OrtCustomOp*, size_t index) {
      return index < steps::kBanks ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_VARIADIC;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t index) {
      return index < steps::kBanks ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
    GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
    GetOutputType = [](const OrtCustomOp*, size_t) {
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_VARIADIC; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
    GetVariadicInputHomogeneity =
        GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 0; };
  }

  void describe_signature() {
    GetInputTypeCount = [](const OrtCustomOp* op) { return of(op).type_.inputs.size(); };
    GetInputType = [](const OrtCustomOp* op, size_t index) {
      return slot_type(of(op).type_.inputs[index].element, of(op).element_);
    };
    GetInputCharacteristic = [](const OrtCustomOp* op, size_t index) {
      return of(op).type_.inputs[index].optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
    GetOutputType = [](const OrtCustomOp* op, size_t) {
      return slot_type(of(op).type_.output, of(op).element_);
    };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  }

  const OperatorType& type_;
  std::string name_;
  DataType element_;
  bool on_gpu_;
};

// Sessions keep pointers to the domain and its operators, so neither is ever freed.
OrtCustomOpDomain* create_domain(const OrtApi& api) {
  constexpr int kFirstWithFourBits = 19;
  auto& ops = *new std::deque<CustomOp>;
  OrtCustomOpDomain* domain = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const OperatorType& type : operator_types()) {
    for (DataType element : type.types) {
      if (bits_of(element) == 4 && runtime_version < kFirstWithFourBits) continue;
      for (int number = 0; number < (type.is_region() ? kRegionNames : 1); ++number) {
        const std::string name = type.name + (type.is_region() ? '_' + std::to_string(number) : "");
        for (bool on_gpu : {true, false})
          check(api,
                api.CustomOpDomain_Add(domain, &ops.emplace_back(type, name, element, on_gpu)));
      }
    }
  }
  return domain;
}

void warn_once(const std::string& obstacle) {
  static std::once_flag warned;
  std::call_once(warned, [&] {
    std::fprintf(stderr, "convpack: warning: %s. Models will run on standard operators.\n",
                 obstacle.c_str());
  });
}

}  // namespace
}  // namespace convpack::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) noexcept {
  using namespace convpack::ort;
  const OrtApi* api = base->GetApi(kApiVersion);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "convpack needs ONNX Runtime 1.18 or later");
  }
  return as_status(*api, "convpack", [&] {
    // With nothing registered, each node runs on the function that the model carries.
    const std::string obstacle = convpack::cuda::installed_driver().obstacle();
    if (!obstacle.empty()) return warn_once(obstacle);
    int major = 0, minor = 0;
    std::sscanf(base->GetVersionString(), "%d.%d", &major, &minor);
    runtime_version = 100 * (major - 1) + minor;
    static OrtCustomOpDomain* const domain = create_domain(*api);
    check(*api, api->AddCustomOpDomain(options, domain));
  });
}

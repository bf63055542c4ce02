// Offers every operator to ONNX Runtime, in each element type, for the CUDA and CPU providers.
#include <cstdio>
#include <deque>
#include <mutex>

#include "kernels/cuda/driver.h"
#include "onnx_ops/node_kernel.h"

namespace convpack::ort {
namespace {

ONNXTensorElementDataType onnx_type(DataType type) {
  switch (type) {
    case DataType::kFloat16:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
    case DataType::kBFloat16:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
    case DataType::kInt8:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8;
    case DataType::kUInt8:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
    case DataType::kFloat32:
      break;
  }
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

class CustomOp : public OrtCustomOp {
 public:
  CustomOp(const OperatorType& type, DataType element, bool on_gpu)
      : OrtCustomOp{}, type_(type), element_(element), on_gpu_(on_gpu) {
    version = kApiVersion;
    describe_signature();
    GetName = [](const OrtCustomOp* op) { return of(op).type_.name; };
    GetExecutionProviderType = [](const OrtCustomOp* op) -> const char* {
      return of(op).on_gpu_ ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info,
                        void** result) {
      auto kernel =
          std::make_unique<NodeKernel>(*api, of(op).type_, of(op).element_, of(op).on_gpu_);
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

  void describe_signature() {
    GetInputTypeCount = [](const OrtCustomOp* op) { return of(op).type_.inputs.size(); };
    GetInputType = [](const OrtCustomOp* op, size_t index) {
      const InputSlot::Element element = of(op).type_.inputs[index].element;
      if (element == InputSlot::kInt32) return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
      if (element == InputSlot::kInt8) return onnx_type(DataType::kInt8);
      return onnx_type(element == InputSlot::kFloat32 ? DataType::kFloat32 : of(op).element_);
    };
    GetInputCharacteristic = [](const OrtCustomOp* op, size_t index) {
      return of(op).type_.inputs[index].optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
    GetOutputType = [](const OrtCustomOp* op, size_t) { return onnx_type(of(op).element_); };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  }

  const OperatorType& type_;
  DataType element_;
  bool on_gpu_;
};

// Sessions keep pointers to the domain and its operators, so neither is ever freed.
OrtCustomOpDomain* create_domain(const OrtApi& api) {
  auto& ops = *new std::deque<CustomOp>;
  OrtCustomOpDomain* domain = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const OperatorType& type : operator_types()) {
    for (DataType element : type.types) {
      for (bool on_gpu : {true, false}) {
        check(api, api.CustomOpDomain_Add(domain, &ops.emplace_back(type, element, on_gpu)));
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
    static OrtCustomOpDomain* const domain = create_domain(*api);
    check(*api, api->AddCustomOpDomain(options, domain));
  });
}

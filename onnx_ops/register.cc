// Offers every operator to ONNX Runtime, in each element type, for the CUDA and CPU providers.
#include <cstdio>
#include <deque>
#include <mutex>

#include "kernels/cuda/driver.h"
#include "onnx_ops/node_kernel.h"

namespace convpack::ort {
namespace {

ONNXTensorElementDataType onnx_type(InputSlot::Element element, DataType own) {
  constexpr ONNXTensorElementDataType kByDataType[] = {
      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,     ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4,     ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4};
  const bool is_wide = bits_of(own) == 16;
  if (element == InputSlot::kSums)
    return is_wide ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
  if (element == InputSlot::kWeights) own = is_wide ? DataType::kInt16 : DataType::kInt8;
  if (element == InputSlot::kFloat32) own = DataType::kFloat32;
  return kByDataType[static_cast<int>(own)];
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
      return onnx_type(of(op).type_.inputs[index].element, of(op).element_);
    };
    GetInputCharacteristic = [](const OrtCustomOp* op, size_t index) {
      return of(op).type_.inputs[index].optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
    GetOutputType = [](const OrtCustomOp* op, size_t) {
      return onnx_type(of(op).type_.output, of(op).element_);
    };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  }

  const OperatorType& type_;
  DataType element_;
  bool on_gpu_;
};

// Sessions keep pointers to the domain and its operators, so neither is ever freed.
OrtCustomOpDomain* create_domain(const OrtApi& api, bool knows_four_bits) {
  auto& ops = *new std::deque<CustomOp>;
  OrtCustomOpDomain* domain = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const OperatorType& type : operator_types()) {
    for (DataType element : type.types) {
      if (bits_of(element) == 4 && !knows_four_bits) continue;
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
    constexpr int kFirstWithFourBits = 19;
    static OrtCustomOpDomain* const domain =
        create_domain(*api, std::atoi(base->GetVersionString() + 2) >= kFirstWithFourBits ||
                                *base->GetVersionString() > '1');
    check(*api, api->AddCustomOpDomain(options, domain));
  });
}

#pragma once

#include "kernels/operators/operator.h"
#include "onnx_ops/api.h"

namespace convpack::ort {

ONNXTensorElementDataType onnx_type(const Format& format);

// One node of one session. `compute` may run on several threads at once.
class NodeKernel {
 public:
  NodeKernel(const OrtApi& api, const OperatorType& type, const char* name, DataType element,
             bool on_gpu);

  OrtStatus* configure(const OrtKernelInfo* info) noexcept;
  OrtStatus* compute(OrtKernelContext* context) const noexcept;

 private:
  class Run;

  const OrtApi& api_;
  const OperatorType& type_;
  DataType element_;
  bool on_gpu_, allows_tf32_ = false;
  std::string subject_;
  std::unique_ptr<Operator> operator_;
  cuda::KernelChoice choice_ = cuda::KernelChoice::from_environment();
};

}  // namespace convpack::ort

#pragma once

#include "kernels/contract/operator.h"
#include "onnx_ops/api.h"

namespace convpack::ort {

// One node of one session. `compute` may run on several threads at once.
class NodeKernel {
 public:
  NodeKernel(const OrtApi& api, const OperatorType& type, DataType element, bool on_gpu);

  OrtStatus* configure(const OrtKernelInfo* info) noexcept;
  OrtStatus* compute(OrtKernelContext* context) const noexcept;

 private:
  std::vector<Tensor> read_inputs(OrtKernelContext* context) const;
  Tensor allocate_output(OrtKernelContext* context, const Shape& shape) const;
  cuda::Queue queue(OrtKernelContext* context) const;

  const OrtApi& api_;
  const OperatorType& type_;
  DataType element_;
  bool on_gpu_;
  std::string subject_;
  std::unique_ptr<Operator> operator_;
  cuda::KernelChoice choice_ = cuda::KernelChoice::from_environment();
};

}  // namespace convpack::ort

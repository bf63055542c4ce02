#include "onnx_ops/node_kernel.h"

#include "kernels/contract/require.h"
#include "kernels/cuda/choice/survey.h"

namespace convpack::ort {
namespace {

// The CUDA provider's resource ids. Their header is missing from some of ONNX Runtime's packages.
enum CudaResource { kDeviceId = 10004, kUseTf32 = 10011 };
constexpr int kCudaResourceVersion = 3;

class AttributeReader final : public AttributeVisitor {
 public:
  AttributeReader(const OrtApi& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  void operator()(const char* name, int64_t& value) override {
    expect(name, "an integer", api_.KernelInfoGetAttribute_int64(info_, name, &value));
  }

  void operator()(const char* name, float& value) override {
    expect(name, "a float", api_.KernelInfoGetAttribute_float(info_, name, &value));
  }

  void operator()(const char* name, std::string& value) override {
    read_sequence(name, "a string", api_.KernelInfoGetAttribute_string, value);
    value.pop_back();  // The terminator.
  }

  void operator()(const char* name, std::vector<int64_t>& values) override {
    read_sequence(name, "a list of integers", api_.KernelInfoGetAttributeArray_int64, values);
  }

 private:
  template <class Getter, class Sequence>
  void read_sequence(const char* name, const char* kind, Getter get, Sequence& sequence) const {
    size_t size = 0;
    expect(name, kind, get(info_, name, nullptr, &size));
    sequence.resize(size);
    expect(name, kind, get(info_, name, sequence.data(), &size));
  }

  void expect(const char* name, const char* kind, OrtStatus* status) const {
    if (status == nullptr) return;
    api_.ReleaseStatus(status);
    refuse("attribute '", name, "' is missing or is not ", kind);
  }

  const OrtApi& api_;
  const OrtKernelInfo* info_;
};

std::string node_name(const OrtApi& api, const OrtKernelInfo* info) {
  size_t size = 0;
  check(api, api.KernelInfo_GetNodeName(info, nullptr, &size));
  std::string name(size, '\0');
  check(api, api.KernelInfo_GetNodeName(info, name.data(), &size));
  return name.c_str();
}

std::string describe_call(const std::string& subject, const std::vector<Tensor>& inputs,
                          const Tensor& output) {
  std::ostringstream text;
  text << subject << "\t[";
  for (const Tensor& input : inputs) text << input.shape << ", ";
  text << output.shape << ']';
  return text.str();
}

}  // namespace

NodeKernel::NodeKernel(const OrtApi& api, const OperatorType& type, DataType element, bool on_gpu)
    : api_(api), type_(type), element_(element), on_gpu_(on_gpu), subject_(type.name) {}

OrtStatus* NodeKernel::configure(const OrtKernelInfo* info) noexcept {
  return as_status(api_, subject_, [&] {
    subject_ += " node '" + node_name(api_, info) + "'";
    AttributeReader reader(api_, info);
    operator_ = type_.create();
    operator_->visit_attributes(reader);
    operator_->prepare();
  });
}

OrtStatus* NodeKernel::compute(OrtKernelContext* context) const noexcept {
  return as_status(api_, subject_, [&] {
    const std::vector<Tensor> inputs = read_inputs(context);
    const Tensor output = allocate_output(context, operator_->output_shape(inputs));
    if (!on_gpu_) return operator_->run(element_, inputs, output, nullptr);
    const cuda::Queue gpu = queue(context);
    const cuda::DeviceScope scope(gpu.device.id);
    const auto run = [&](const cuda::Queue& on) { operator_->run(element_, inputs, output, &on); };
    choice_.survey_file.empty() ? run(gpu)
                                : cuda::survey(describe_call(subject_, inputs, output), gpu, run);
  });
}

std::vector<Tensor> NodeKernel::read_inputs(OrtKernelContext* context) const {
  size_t count = 0;
  check(api_, api_.KernelContext_GetInputCount(context, &count));
  std::vector<Tensor> inputs;
  inputs.reserve(count);
  for (size_t index = 0; index < count; ++index) {
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(context, index, &value));
    if (value == nullptr) break;  // Optional inputs come last and have no gaps.

    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api_, api_.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
        info, api_.ReleaseTensorTypeAndShapeInfo);
    size_t rank = 0;
    check(api_, api_.GetDimensionsCount(info, &rank));
    require(rank <= kMaxRank, "input '", type_.inputs.at(index).name, "' has ", rank, " axes");
    Shape shape;
    shape.rank = static_cast<int>(rank);
    check(api_, api_.GetDimensions(info, shape.dims.data(), rank));

    void* data = nullptr;
    check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    inputs.push_back(Tensor::contiguous(data, shape));
  }
  return inputs;
}

Tensor NodeKernel::allocate_output(OrtKernelContext* context, const Shape& shape) const {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context, 0, shape.dims.data(), shape.rank, &value));
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(value, &data));
  return Tensor::contiguous(data, shape);
}

cuda::Queue NodeKernel::queue(OrtKernelContext* context) const {
  // The provider returns each of its options in the bits of a pointer.
  const auto option = [&](CudaResource id) {
    void* bits = nullptr;
    check(api_, api_.KernelContext_GetResource(context, kCudaResourceVersion, id, &bits));
    return static_cast<int>(reinterpret_cast<intptr_t>(bits));
  };
  void* stream = nullptr;
  check(api_, api_.KernelContext_GetGPUComputeStream(context, &stream));
  return {cuda::device_with_id(option(kDeviceId)), static_cast<CUstream_st*>(stream),
          option(kUseTf32) != 0 && cuda::environment_allows_tf32(), choice_};
}

}  // namespace convpack::ort

#include "onnx_ops/node_kernel.h"

#include <cstring>

#include "kernels/device/memory.h"
#include "kernels/problem/require.h"

namespace convpack::ort {
namespace {

// Of the CUDA provider's resources. Their header is missing from some of ONNX Runtime's packages.
constexpr int kCudaResourceVersion = 3, kHostAllocator = 10003, kUseTf32 = 10011;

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

struct TypedTensor {
  Tensor tensor;
  ONNXTensorElementDataType type;
};

TypedTensor read_tensor(const OrtApi& api, const OrtValue* value) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api, api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, api.ReleaseTensorTypeAndShapeInfo);
  size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  require(rank <= kMaxRank, "an input has ", rank, " axes");
  Shape shape;
  shape.rank = static_cast<int>(rank);
  check(api, api.GetDimensions(info, shape.dims.data(), rank));
  ONNXTensorElementDataType type;
  check(api, api.GetTensorElementType(info, &type));
  void* data = nullptr;
  check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return {Tensor::contiguous(data, shape), type};
}

// They are the session's initializers, and last as long as it does.
steps::Weights read_weights(const OrtApi& api, const OrtKernelInfo* info) {
  size_t count = 0;
  check(api, api.KernelInfo_GetInputCount(info, &count));
  steps::Weights weights;
  for (size_t bank = 0; bank < std::min(count, weights.size()); ++bank) {
    int is_constant = 0;
    const OrtValue* value = nullptr;
    check(api, api.KernelInfoGetConstantInput_tensor(info, bank, &is_constant, &value));
    if (!is_constant) continue;
    const auto [tensor, type] = read_tensor(api, value);
    const DataType element = steps::kBankTypes[bank];
    require(type == onnx_type(Format{element}), "input '", steps::kBankNames[bank],
            "' has another type");
    weights[bank] = {tensor.data, tensor.shape.elements() * size_of(element)};
  }
  return weights;
}

// A provider that is a plugin keeps its options among the session's entries, under several
// prefixes, and convpack.session repeats the CUDA provider's there.
bool session_forbids_tf32(const OrtApi& api, const OrtKernelInfo* info) {
  constexpr int kFirstWithEntries = 24;
  if (runtime_version < kFirstWithEntries) return false;
  OrtKeyValuePairs* entries = nullptr;
  check(api, api.KernelInfo_GetConfigEntries(info, &entries));
  const char *const *keys = nullptr, *const *values = nullptr;
  size_t count = 0;
  api.GetKeyValuePairs(entries, &keys, &values, &count);
  bool forbids = false;
  for (size_t i = 0; i < count; ++i) {
    const std::string_view key = keys[i];
    const bool is_false = std::strcspn(values[i], "0fF") == 0 && *values[i] != '\0';
    forbids = forbids || (key.substr(key.rfind('.') + 1) == "use_tf32" && is_false);
  }
  api.ReleaseKeyValuePairs(entries);
  return forbids;
}

}  // namespace

ONNXTensorElementDataType onnx_type(const Format& format) {
  constexpr ONNXTensorElementDataType kByDataType[] = {
      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,     ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4,     ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4};
  return format.is_truth() ? ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL : kByDataType[int(format.type)];
}

NodeKernel::NodeKernel(const OrtApi& api, const OperatorType& type, const char* name,
                       DataType element, bool on_gpu)
    : api_(api), type_(type), element_(element), on_gpu_(on_gpu), subject_(name) {}

OrtStatus* NodeKernel::configure(const OrtKernelInfo* info) noexcept {
  return as_status(api_, subject_, [&] {
    subject_ += " node '" + node_name(api_, info) + "'";
    allows_tf32_ = cuda::environment_allows_tf32() && !session_forbids_tf32(api_, info);
    AttributeReader reader(api_, info);
    operator_ = type_.create();
    operator_->visit_attributes(reader);
    operator_->prepare(type_.is_region() ? read_weights(api_, info) : steps::Weights{});
    size_t outputs = 0;
    check(api_, api_.KernelInfo_GetOutputCount(info, &outputs));
    require(int(outputs) == operator_->output_count(), "it has ", outputs,
            " outputs, but its steps call for ", operator_->output_count());
  });
}

// One call of `compute`.
class NodeKernel::Run final : Host {
 public:
  Run(const NodeKernel& kernel, OrtKernelContext* context)
      : kernel_(kernel), api_(kernel.api_), operator_(*kernel.operator_), context_(context) {}

  // The arena hands the memory out again only in the order of the stream.
  ~Run() {
    if (scratch_ != nullptr) allocator_->Free(allocator_, scratch_);
    if (allocator_ != nullptr) api_.ReleaseAllocator(allocator_);
  }

  void compute() {
    const std::vector<Tensor> inputs = read_inputs();
    if (!kernel_.on_gpu_) return operator_.run(kernel_.element_, inputs, *this, nullptr);
    const cuda::Queue gpu = queue();
    const cuda::DeviceScope scope(gpu.device.id);
    operator_.run(kernel_.element_, inputs, *this, &gpu);
  }

 private:
  Tensor output(int index, const Shape& shape) override {
    OrtValue* value = nullptr;
    check(api_,
          api_.KernelContext_GetOutput(context_, index, shape.dims.data(), shape.rank, &value));
    require(value != nullptr, "output ", index, " has no name");
    return checked_tensor(value, operator_.input_count() + index);
  }

  void* scratch(int64_t bytes) override {
    if (!kernel_.on_gpu_) return host_scratch_.emplace(bytes, nullptr).data();
    check(api_, api_.KernelContext_GetAllocator(context_, place_, &allocator_));
    check(api_, api_.KernelContext_GetScratchBuffer(context_, place_, bytes, &scratch_));
    if (scratch_ == nullptr) throw std::runtime_error("the GPU has no memory for its tensors");
    return scratch_;
  }

  const std::string& subject() const override { return kernel_.subject_; }

  // The runtime checks only the types that an operator declares, and a region declares none.
  Tensor checked_tensor(const OrtValue* value, int position) const {
    const bool is_input = position < operator_.input_count();
    const TypedTensor found = read_tensor(api_, value);
    const std::optional<Format> format = operator_.format(position);
    require(!format || found.type == onnx_type(*format), is_input ? "input " : "output ",
            is_input ? position : position - operator_.input_count(),
            " has another type than its step");
    return found.tensor;
  }

  std::vector<Tensor> read_inputs() {
    size_t count = 0;
    check(api_, api_.KernelContext_GetInputCount(context_, &count));
    const size_t first = kernel_.type_.is_region() ? steps::kBanks : 0;
    require(first == 0 || count == first + operator_.input_count(), "it has ", int(count - first),
            " inputs after its weights, but its steps call for ", operator_.input_count());
    std::vector<Tensor> inputs;
    for (size_t index = first; index < count; ++index) {
      const OrtValue* value = nullptr;
      check(api_, api_.KernelContext_GetInput(context_, index, &value));
      if (value == nullptr) break;  // Optional inputs come last and have no gaps.
      inputs.push_back(checked_tensor(value, inputs.size()));
      if (place_ == nullptr) check(api_, api_.GetTensorMemoryInfo(value, &place_));
    }
    require(!inputs.empty(), "its first input is missing");
    return inputs;
  }

  // A stream that another provider made gives device 0 whatever was asked, and the tensors do not.
  cuda::Queue queue() const {
    int device = 0;
    void* stream = nullptr;
    check(api_, api_.MemoryInfoGetId(place_, &device));
    check(api_, api_.KernelContext_GetGPUComputeStream(context_, &stream));
    // The provider returns each of its options in the bits of a pointer. A stream with no resources
    // at all gets the provider's default.
    const bool allows_tf32 =
        kernel_.allows_tf32_ && (has_resource(kUseTf32) || !has_resource(kHostAllocator));
    return {cuda::device_with_id(device), static_cast<CUstream_st*>(stream), allows_tf32,
            kernel_.choice_};
  }

  bool has_resource(int id) const {
    void* resource = nullptr;
    api_.ReleaseStatus(
        api_.KernelContext_GetResource(context_, kCudaResourceVersion, id, &resource));
    return resource != nullptr;
  }

  const NodeKernel& kernel_;
  const OrtApi& api_;
  const Operator& operator_;
  OrtKernelContext* context_;
  const OrtMemoryInfo* place_ = nullptr;
  OrtAllocator* allocator_ = nullptr;
  void* scratch_ = nullptr;
  std::optional<Memory> host_scratch_;
};

OrtStatus* NodeKernel::compute(OrtKernelContext* context) const noexcept {
  return as_status(api_, subject_, [&] { Run(*this, context).compute(); });
}

}  // namespace convpack::ort

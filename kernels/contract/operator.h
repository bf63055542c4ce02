// All that an adapter knows of an operator. No runtime's types appear here.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/contract/extent.h"
#include "kernels/contract/tensor.h"
#include "kernels/cuda/queue.h"

namespace convpack {

constexpr char kDomain[] = "convpack";

// An operator names each attribute once, to one of these, which may fill it in or list it.
class AttributeVisitor {
 public:
  virtual ~AttributeVisitor() = default;
  virtual void operator()(const char* name, int64_t& value) = 0;
  virtual void operator()(const char* name, float& value) = 0;
  virtual void operator()(const char* name, std::string& value) = 0;
  virtual void operator()(const char* name, std::vector<int64_t>& values) = 0;
};

// One size of an output, for a runtime with symbolic shapes.
struct OutputAxis {
  struct Source {
    int input, axis;
  };

  Extent extent;
  Source source;  // Unused if the extent is constant.
  std::optional<Source> broadcasts_with;
};

// Every method reports bad attributes or shapes with std::invalid_argument.
class Operator {
 public:
  virtual ~Operator() = default;

  virtual void visit_attributes(AttributeVisitor& visit) = 0;

  // Checks the attributes, once they are filled in. Afterwards the object never changes, so that
  // any number of threads can run it.
  virtual void prepare() = 0;

  virtual int input_count() const = 0;
  virtual std::vector<OutputAxis> output_axes() const = 0;

  // Whether that input, or after them the output, is an image with an NCHW shape. Its memory can
  // then be in any order.
  virtual bool is_nchw(int position) const = 0;

  // The one operator that needs scratch memory takes it from a pool, in the order of the stream.
  size_t workspace_bytes() const { return 0; }

  // Checks the inputs' shapes too.
  virtual Shape output_shape(const std::vector<Tensor>& inputs) const = 0;

  // Takes inputs that `output_shape` accepted. Computes on the CPU if `queue` is null; otherwise
  // it only queues work that a CUDA graph can capture, and never synchronizes.
  virtual void run(DataType type, const std::vector<Tensor>& inputs, const Tensor& output,
                   const cuda::Queue* queue) const = 0;

  // The kernels that a runtime may time for such a call, as values of KernelChoice::tactic.
  virtual std::vector<int> tactics(DataType type, const std::vector<Tensor>& inputs,
                                   const Tensor& output) const = 0;
};

struct InputSlot {
  // kOwn is the operator's type. For one of 16 bits, weights are int16 and sums are int64. For a
  // narrower one, they are int8 and int32.
  enum Element { kOwn, kFloat32, kWeights, kSums };

  const char* name;
  Element element = kOwn;
  bool optional = false;
};

constexpr std::initializer_list<DataType> kFloatTypes = {DataType::kFloat32, DataType::kFloat16,
                                                         DataType::kBFloat16};
constexpr std::initializer_list<DataType> kByteTypes = {DataType::kInt8, DataType::kUInt8};
constexpr std::initializer_list<DataType> kIntegerTypes = {DataType::kInt8,  DataType::kUInt8,
                                                           DataType::kInt16, DataType::kUInt16,
                                                           DataType::kInt4,  DataType::kUInt4};

struct OperatorType {
  // The first that has the operator's type.
  int own_input() const { return inputs[0].element == InputSlot::kOwn ? 0 : 1; }

  const char* name;
  std::vector<InputSlot> inputs;
  std::unique_ptr<Operator> (*create)();
  std::vector<DataType> types = kFloatTypes;  // That the operator may have.
  InputSlot::Element output = InputSlot::kOwn;
};

template <class Concrete>
std::unique_ptr<Operator> make_operator() {
  return std::make_unique<Concrete>();
}

const std::vector<OperatorType>& operator_types();

}  // namespace convpack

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

  // No kernel needs scratch memory so far.
  size_t workspace_bytes() const { return 0; }

  // Checks the inputs' shapes too.
  virtual Shape output_shape(const std::vector<Tensor>& inputs) const = 0;

  // Takes inputs that `output_shape` accepted. Computes on the CPU if `queue` is null; otherwise
  // it only launches kernels, and never allocates device memory or synchronizes.
  virtual void run(DataType type, const std::vector<Tensor>& inputs, const Tensor& output,
                   const cuda::Queue* queue) const = 0;

  // The kernels that a runtime may time for such a call, as values of KernelChoice::tactic.
  virtual std::vector<int> tactics(DataType type, const std::vector<Tensor>& inputs,
                                   const Tensor& output) const = 0;
};

struct InputSlot {
  enum Element { kLikeOutput, kFloat32, kInt8, kInt32 };

  const char* name;
  Element element = kLikeOutput;
  bool optional = false;
};

constexpr std::initializer_list<DataType> kFloatTypes = {DataType::kFloat32, DataType::kFloat16,
                                                         DataType::kBFloat16};
constexpr std::initializer_list<DataType> kByteTypes = {DataType::kInt8, DataType::kUInt8};

struct OperatorType {
  const char* name;
  std::vector<InputSlot> inputs;
  std::unique_ptr<Operator> (*create)();
  std::vector<DataType> types = kFloatTypes;  // That the output may have.
};

template <class Concrete>
std::unique_ptr<Operator> make_operator() {
  return std::make_unique<Concrete>();
}

const std::vector<OperatorType>& operator_types();

}  // namespace convpack

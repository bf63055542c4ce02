// All that an adapter knows of an operator. No runtime's types appear here.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/device/queue.h"
#include "kernels/problem/attribute.h"
#include "kernels/problem/tensor.h"
#include "kernels/steps/step.h"

namespace convpack {

constexpr char kDomain[] = "convpack";

// What a runtime provides for one run.
class Host {
 public:
  virtual Tensor output(int index, const Shape& shape) = 0;

  // It starts on a multiple of 64 bytes, and is the run's own in the order of its stream.
  virtual void* scratch(int64_t bytes) = 0;

  virtual const std::string& subject() const = 0;

 protected:
  ~Host() = default;
};

// Every method reports bad attributes or shapes with std::invalid_argument. A position counts the
// inputs, and then the outputs. `type` is the one that the runtime chose among OperatorType::types.
class Operator {
 public:
  virtual ~Operator() = default;

  virtual void visit_attributes(AttributeVisitor& visit) = 0;

  // Checks the attributes, once they are filled in. Afterwards any number of threads can run it.
  // The weights stay in host memory for as long as it lives.
  virtual void prepare(const steps::Weights& weights) = 0;

  virtual int input_count() const = 0;
  virtual int output_count() const { return 1; }

  // If the operator states it, and no InputSlot does.
  virtual std::optional<Format> format(int) const { return std::nullopt; }

  // Whether that tensor is an image with an NCHW shape. Its memory can then be in any order.
  virtual bool is_nchw(int position) const = 0;

  // Checks the inputs' shapes too, as far as they are known.
  virtual std::vector<SymbolicShape> output_shapes(
      const std::vector<SymbolicShape>& inputs) const = 0;

  // Computes on the CPU if `queue` is null. Otherwise it queues work that a CUDA graph can capture,
  // and never waits for the queue's stream.
  virtual void run(DataType type, const std::vector<Tensor>& inputs, Host& host,
                   const cuda::Queue* queue) const = 0;

  // The kernels that a runtime may time for such a call, as values of KernelChoice::tactic.
  virtual std::vector<int> tactics(DataType type, const std::vector<Tensor>& inputs,
                                   const std::vector<Tensor>& outputs) const = 0;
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
  // A region has weights in host memory, and any count of tensors, whose types its steps give.
  bool is_region() const { return inputs.empty(); }

  // The first that has the operator's type.
  int own_input() const { return is_region() || inputs[0].element == InputSlot::kOwn ? 0 : 1; }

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

// The region, and then the operators of the first release.
const std::vector<OperatorType>& operator_types();

}  // namespace convpack

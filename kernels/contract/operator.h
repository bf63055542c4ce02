// All that an adapter knows of an operator. No runtime's types appear here.
#pragma once

#include <memory>
#include <string>
#include <vector>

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

// Every method reports bad attributes or shapes with std::invalid_argument.
class Operator {
 public:
  virtual ~Operator() = default;

  virtual void visit_attributes(AttributeVisitor& visit) = 0;

  // Checks the attributes, once they are filled in. Afterwards the object never changes, so that
  // any number of threads can run it.
  virtual void prepare() = 0;

  // Checks the inputs' shapes too.
  virtual Shape output_shape(const std::vector<Tensor>& inputs) const = 0;

  // Takes inputs that `output_shape` accepted. Computes on the CPU if `queue` is null; otherwise
  // it only launches kernels, and never allocates device memory or synchronizes.
  virtual void run(DataType type, const std::vector<Tensor>& inputs, const Tensor& output,
                   const cuda::Queue* queue) const = 0;
};

struct InputSlot {
  enum Element { kLikeOutput, kFloat32 };

  const char* name;
  Element element = kLikeOutput;
  bool optional = false;
};

struct OperatorType {
  const char* name;
  std::vector<InputSlot> inputs;
  std::unique_ptr<Operator> (*create)();
};

template <class Concrete>
std::unique_ptr<Operator> make_operator() {
  return std::make_unique<Concrete>();
}

const std::vector<OperatorType>& operator_types();

}  // namespace convpack

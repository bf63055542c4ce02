// Parses, plans and runs regions on the CPU, with zeros for weights and inputs. Prints a line for
// each: "ran", or the message that refused it.
//
// A job is: INPUTS, each as RANK SIZES...; then BYTES, a space, and so many bytes of steps.
#include <cstring>
#include <iostream>

#include "kernels/operators/region.h"

using namespace convpack;

namespace {

constexpr int64_t kMostBytes = 1 << 20;

int64_t next_number() {
  int64_t number = 0;
  std::cin >> number;
  return number;
}

struct StepsReader final : AttributeVisitor {
  void operator()(const char*, std::string& text) override {
    text.resize(next_number());
    std::cin.ignore().read(text.data(), text.size());
  }
  void operator()(const char*, int64_t&) override {}
  void operator()(const char*, float&) override {}
  void operator()(const char*, std::vector<int64_t>&) override {}
};

// Each tensor has an allocation of its exact size.
struct ExactMemory final : Host {
  explicit ExactMemory(const Operator& op) : op(op) {}
  ~ExactMemory() {
    for (void* block : blocks) operator delete(block, std::align_val_t{64});
  }

  Tensor tensor(int position, const Shape& shape) {
    return Tensor::contiguous(scratch(shape.elements() * size_of(op.format(position)->type)),
                              shape);
  }

  Tensor output(int index, const Shape& shape) override {
    return tensor(op.input_count() + index, shape);
  }

  void* scratch(int64_t bytes) override {
    require(bytes <= kMostBytes, "too large for this test");
    return std::memset(blocks.emplace_back(operator new(bytes, std::align_val_t{64})), 0, bytes);
  }

  const std::string& subject() const override { return name; }

  const Operator& op;
  std::string name;
  std::vector<void*> blocks;
};

}  // namespace

int main() {
  const std::vector<char> zeros(kMostBytes);
  steps::Weights weights;
  weights.fill({zeros.data(), kMostBytes});
  for (int count; std::cin >> count;) {
    std::vector<Shape> shapes(count);
    for (Shape& shape : shapes) {
      shape.rank = next_number();
      for (int axis = 0; axis < shape.rank; ++axis) shape[axis] = next_number();
    }
    const std::unique_ptr<Operator> op = region_type().create();
    StepsReader reader;
    op->visit_attributes(reader);
    try {
      op->prepare(weights);
      ExactMemory memory(*op);
      std::vector<Tensor> inputs;
      for (int i = 0; i < op->input_count(); ++i)
        inputs.push_back(memory.tensor(i, shapes[i % count]));
      op->run(DataType::kFloat32, inputs, memory, nullptr);
      std::cout << "ran" << std::endl;
    } catch (const std::invalid_argument& error) {
      std::cout << error.what() << std::endl;
    }
  }
}

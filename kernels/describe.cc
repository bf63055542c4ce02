// The C door of the library: what it holds and what it finds, as JSON for the Python package.
#include "kernels/contract/operator.h"
#include "kernels/cuda/choice/tuning.h"
#include "kernels/cuda/driver.h"

namespace convpack {
namespace {

std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (char letter : text) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter >= ' ' && letter <= '~' ? letter : '?';
  }
  return result + '"';
}

void append(std::string& list, const std::string& item) {
  list += (list.empty() ? "" : ",") + item;
}

struct AttributeLister final : AttributeVisitor {
  void operator()(const char* name, int64_t&) override { add(name, "INT"); }
  void operator()(const char* name, float&) override { add(name, "FLOAT"); }
  void operator()(const char* name, std::string&) override { add(name, "STRING"); }
  void operator()(const char* name, std::vector<int64_t>&) override { add(name, "INTS"); }
  void add(const char* name, const char* type) {
    append(members, quoted(name) + ":" + quoted(type));
  }

  std::string members;
};

std::string describe_operators() {
  std::string operators;
  for (const OperatorType& type : operator_types()) {
    AttributeLister attributes;
    type.create()->visit_attributes(attributes);
    std::string inputs;
    for (const InputSlot& slot : type.inputs) append(inputs, quoted(slot.name));
    append(operators, quoted(type.name) + ":{\"inputs\":[" + inputs + "],\"attributes\":{" +
                          attributes.members + "}}");
  }
  return "{" + operators + "}";
}

std::string describe() {
  const cuda::Driver& driver = cuda::installed_driver();
  std::string gpus;
  for (const auto& [name, capability] : driver.gpus) {
    append(gpus,
           "{\"name\":" + quoted(name) + ",\"capability\":" + std::to_string(capability) + "}");
  }
  return "{\"operators\":" + describe_operators() +
         ",\"driver_cuda\":" + std::to_string(driver.cuda_version) + ",\"gpus\":[" + gpus +
         "],\"obstacle\":" + quoted(driver.obstacle()) + "}";
}

}  // namespace
}  // namespace convpack

// These are private to the Python package, which always ships with the library that it calls.
extern "C" __attribute__((visibility("default"))) const char* convpack_private_describe() noexcept {
  static const std::string description = convpack::describe();
  return description.c_str();
}

extern "C" __attribute__((visibility("default"))) const char*
convpack_private_tuning_path() noexcept {
  thread_local std::string path;
  return (path = convpack::cuda::tuning_path()).c_str();
}

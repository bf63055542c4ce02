// The C door of the library: what it holds and what it finds, as JSON for the Python package.
#include "kernels/device/driver.h"
#include "kernels/operators/region.h"
#include "kernels/plan/choice/tuning.h"
#include "kernels/plan/layers.h"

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
  std::string gpus, fusions;
  for (const std::string& name : plan::fusion_names()) append(fusions, quoted(name));
  for (const auto& [name, capability] : driver.gpus) {
    append(gpus,
           "{\"name\":" + quoted(name) + ",\"capability\":" + std::to_string(capability) + "}");
  }
  return "{\"operators\":" + describe_operators() + ",\"fusions\":[" + fusions +
         "],\"driver_cuda\":" + std::to_string(driver.cuda_version) + ",\"gpus\":[" + gpus +
         "],\"obstacle\":" + quoted(driver.obstacle()) + "}";
}

}  // namespace
}  // namespace convpack

// These are private to the Python package, which always ships with the library that it calls.
extern "C" __attribute__((visibility("default"))) const char* convpack_private_describe() noexcept {
  static const std::string description = convpack::describe();
  return description.c_str();
}

// Gives JSON: what the kernels can use of the current GPU, or else a message.
extern "C" __attribute__((visibility("default"))) const char* convpack_private_device() noexcept {
  using std::to_string;
  thread_local std::string result;
  try {
    const convpack::cuda::Device& device = convpack::cuda::current_device();
    result = "{\"code\":" + to_string(device.capability) +
             ",\"has_wgmma\":" + to_string(device.has_wgmma) +
             ",\"largest_cluster\":" + to_string(device.largest_cluster) +
             ",\"shared_bytes\":" + to_string(device.shared_bytes_per_block) + "}";
  } catch (const std::exception& error) {
    result = convpack::quoted(error.what());
  }
  return result.c_str();
}

// Gives JSON: a list of plans, or else a message.
extern "C" __attribute__((visibility("default"))) const char* convpack_private_plan(
    const char* steps, const convpack::steps::Weights* weights, const int64_t* sizes,
    int count) noexcept {
  thread_local std::string result;
  try {
    result = convpack::describe_plans(steps, *weights, {sizes, sizes + count});
  } catch (const std::exception& error) {
    result = convpack::quoted(error.what());
  }
  return result.c_str();
}

extern "C" __attribute__((visibility("default"))) const char*
convpack_private_tuning_path() noexcept {
  thread_local std::string path;
  return (path = convpack::cuda::tuning_path()).c_str();
}

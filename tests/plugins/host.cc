// Drives the library's plugins in the order in which TensorRT calls them.
//
//   host LIBRARY cpu|cuda < jobs
//
// A job is: TYPE PHASE FIELDS, each as NAME TYPE COUNT VALUES...; then CALLS TENSORS; then for
// each call and tensor (the output last): TYPE FORMAT RANK SIZES... BYTES FILE.
// On cuda, each enqueue writes the output's FILE with a suffix. On cpu, none is made.
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <iostream>
#include <memory>
#include <vector>

#include "plugins/abi.h"

using namespace convpack::trt;

struct convpack::trt::SizeExpression {
  int64_t value;
};

namespace {

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error(#condition)

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

struct Evaluator final : ExpressionFactory {
  const SizeExpression* constant(int64_t value) override {
    return &nodes.emplace_back(SizeExpression{value});
  }

  const SizeExpression* combine(Arithmetic step, const SizeExpression& a,
                                const SizeExpression& b) override {
    if (step == Arithmetic::kSum) return constant(a.value + b.value);
    if (step == Arithmetic::kProduct) return constant(a.value * b.value);
    if (step == Arithmetic::kMax) return constant(std::max(a.value, b.value));
    if (step == Arithmetic::kMin) return constant(std::min(a.value, b.value));
    if (step == Arithmetic::kSubtract) return constant(a.value - b.value);
    if (step == Arithmetic::kLess) return constant(a.value < b.value);
    EXPECT(step == Arithmetic::kFloorDivide);
    return constant(a.value / b.value - (a.value % b.value < 0));
  }

  std::deque<SizeExpression> nodes;
};

// Each value has an allocation of its exact size, at an odd address, as in a stored engine.
struct Fields {
  void add(const std::string& name, FieldType type, int count, const void* data) {
    const size_t bytes = count * (type == FieldType::kChar ? 1 : type == FieldType::kInt64 ? 8 : 4);
    char* copy = storage.emplace_back(bytes + 1).data() + 1;
    if (bytes > 0) std::memcpy(copy, data, bytes);
    fields.push_back({names.emplace_back(name).c_str(), copy, type, count});
    list = {static_cast<int32_t>(fields.size()), fields.data()};
  }

  template <class Element, class Text = Element>
  void read_values(const std::string& name, FieldType type, int count) {
    std::vector<Element> values;
    for (int i = 0; i < count; ++i) values.push_back(next<Text>());
    add(name, type, count, values.data());
  }

  void read() {
    for (int left = next<int>(); left > 0; --left) {
      const auto name = next<std::string>();
      const FieldType type{next<int>()};
      const int count = next<int>();
      if (type == FieldType::kChar) read_values<char, int>(name, type, count);
      if (type == FieldType::kInt32) read_values<int32_t>(name, type, count);
      if (type == FieldType::kInt64) read_values<int64_t>(name, type, count);
      if (type == FieldType::kFloat32) read_values<float>(name, type, count);
    }
  }

  std::deque<std::string> names;
  std::deque<std::vector<char>> storage;
  std::vector<Field> fields;
  FieldList list{};
};

struct Call {
  explicit Call(int tensors) : inputs(tensors - 1) {
    for (int i = 0; i < tensors; ++i) {
      TensorDesc desc{{}, ElementType{next<int>()}, Format{next<int>()}, 1};
      desc.dims.rank = next<int>();
      for (int axis = 0; axis < desc.dims.rank; ++axis) desc.dims.sizes[axis] = next<int64_t>();
      descs.push_back(desc);
      bytes.push_back(next<size_t>());
      files.push_back(next<std::string>());
    }
  }

  int inputs;
  std::vector<TensorDesc> descs;
  std::vector<size_t> bytes;
  std::vector<std::string> files;
};

class Gpu {
 public:
  Gpu() {
    void* context = nullptr;
    call("cuInit", 0);
    call("cuDevicePrimaryCtxRetain", &context, 0);
    call("cuCtxSetCurrent", context);
    call("cuStreamCreate", &stream_, /*non-blocking*/ 1);
  }

  void enqueue(RuntimeCapability& plugin, const Call& job, const std::string& suffix) {
    std::vector<void*> buffers(job.descs.size());
    std::vector<char> data;
    for (int i = 0; i <= job.inputs; ++i) {
      data.assign(job.bytes[i], '\xff');  // NaNs, in every type.
      if (i < job.inputs) std::ifstream(job.files[i]).read(data.data(), data.size());
      call("cuMemAlloc_v2", &buffers[i], data.size());
      call("cuMemcpyHtoD_v2", buffers[i], data.data(), data.size());
    }
    call("cuCtxSynchronize");
    EXPECT(plugin.enqueue(job.descs.data(), &job.descs.back(), buffers.data(), &buffers.back(),
                          nullptr, stream_) == 0);
    call("cuStreamSynchronize", stream_);
    call("cuMemcpyDtoH_v2", data.data(), buffers.back(), data.size());
    std::ofstream(job.files.back() + "." + suffix).write(data.data(), data.size());
    for (void* buffer : buffers) call("cuMemFree_v2", buffer);
  }

 private:
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) {
    if (reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, name))(arguments...) != 0) {
      throw std::runtime_error(name);
    }
  }

  void* driver_ = dlopen("libcuda.so.1", RTLD_NOW);
  CUstream_st* stream_ = nullptr;
};

using Owned = std::unique_ptr<Plugin>;

BuildCapability& build_of(const Owned& plugin) {
  return *static_cast<BuildCapability*>(plugin->capability(Capability::kBuild));
}

RuntimeCapability& runtime_of(const Owned& plugin) {
  return *static_cast<RuntimeCapability*>(plugin->capability(Capability::kRuntime));
}

void check_output(BuildCapability& build, const Call& call) {
  Evaluator evaluator;
  ExpressionBuilder builder{nullptr, &evaluator};
  std::vector<ElementType> types;
  std::vector<ShapeExpression> shapes;
  for (const TensorDesc& desc : call.descs) {
    types.push_back(desc.type);
    shapes.push_back({desc.dims.rank, {}});
    for (int axis = 0; axis < desc.dims.rank; ++axis) {
      shapes.back().sizes[axis] = evaluator.constant(desc.dims.sizes[axis]);
    }
  }
  ElementType type{-1};
  ShapeExpression shape{};
  EXPECT(build.output_count() == 1);
  EXPECT(build.output_types(&type, 1, types.data(), call.inputs) == 0 && type == types.back());
  EXPECT(build.output_shapes(shapes.data(), call.inputs, nullptr, 0, &shape, 1, builder) == 0);
  EXPECT(shape.rank == shapes.back().rank);
  for (int axis = 0; axis < shape.rank; ++axis) {
    EXPECT(shape.sizes[axis]->value == shapes.back().sizes[axis]->value);
  }
}

// Sizes that differ between the first call and the last are open.
std::vector<int32_t> configure(BuildCapability& build, const Call& first, const Call& last) {
  std::vector<DynamicDesc> tensors;
  for (int i = 0; i <= first.inputs; ++i) {
    const Dims& optimal = first.descs[i].dims;
    DynamicDesc tensor{first.descs[i], optimal, last.descs[i].dims, optimal};
    for (int axis = 0; axis < optimal.rank; ++axis) {
      if (optimal.sizes[axis] != tensor.largest.sizes[axis]) tensor.desc.dims.sizes[axis] = -1;
    }
    tensors.push_back(tensor);
    EXPECT(build.supports_format(i, tensors.data(), first.inputs, 1));
  }
  EXPECT(build.configure(tensors.data(), first.inputs, &tensors.back(), 1) == 0);
  EXPECT(build.workspace_bytes(tensors.data(), first.inputs, &tensors.back(), 1) == 0);
  std::vector<int32_t> tactics(build.tactic_count());
  EXPECT(build.list_tactics(tactics.data(), tactics.size()) == 0);
  return tactics;
}

void run(const Owned& plugin, int tactic, const Call& call, Gpu* gpu, const std::string& suffix) {
  RuntimeCapability& runtime = runtime_of(plugin);
  EXPECT(runtime.set_tactic(tactic) == 0);
  EXPECT(runtime.on_shape_change(call.descs.data(), call.inputs, &call.descs.back(), 1) == 0);
  if (gpu != nullptr) gpu->enqueue(runtime, call, suffix);
}

// Each plugin, and each list of fields, is freed as soon as TensorRT could free it.
void run_job(Creator& creator, Gpu* gpu) {
  const Phase phase{next<int>()};
  auto fields = std::make_unique<Fields>();
  fields->read();
  std::vector<Call> calls;
  for (int left = next<int>(), tensors = next<int>(); left > 0; --left) calls.emplace_back(tensors);

  Owned plugin(creator.create("layer", &fields->list, phase));
  fields = std::make_unique<Fields>();
  if (plugin == nullptr) return void(std::cout << "refused\n");
  plugin.reset(plugin->clone());
  const auto* core = static_cast<CoreCapability*>(plugin->capability(Capability::kCore));
  EXPECT(std::string(core->name()) == creator.name());
  for (const Call& call : calls) check_output(build_of(plugin), call);

  std::vector<int32_t> tactics = configure(build_of(plugin), calls.front(), calls.back());
  std::cout << build_of(plugin).timing_cache_id();
  for (int32_t tactic : tactics) {
    std::cout << ' ' << tactic;
    run(Owned(plugin->clone()), tactic, calls.front(), gpu, std::to_string(tactic));
  }
  std::cout << '\n';

  const FieldList& stored = *runtime_of(plugin).fields_to_serialize();
  for (const Field* field = stored.fields; field != stored.fields + stored.count; ++field) {
    fields->add(field->name, field->type, field->length, field->data);
  }
  plugin.reset(creator.create("layer", &fields->list, Phase::kRuntime));
  fields.reset();
  EXPECT(plugin != nullptr);
  plugin.reset(runtime_of(plugin).attach_to_context(nullptr));
  for (const Call& call : calls)
    run(plugin, tactics.empty() ? 0 : tactics.back(), call, gpu, "stored");
}

}  // namespace

int main(int, char** arguments) try {
  void* library = dlopen(arguments[1], RTLD_LAZY);
  if (library == nullptr) throw std::runtime_error(dlerror());
  reinterpret_cast<void (*)(void*)>(dlsym(library, "setLoggerFinder"))(nullptr);
  int32_t count = 0;
  Creator* const* creators =
      reinterpret_cast<Creator* const* (*)(int32_t&)>(dlsym(library, "getCreators"))(count);
  const auto gpu = std::string(arguments[2]) == "cuda" ? std::make_unique<Gpu>() : nullptr;
  for (std::string type; std::cin >> type;) {
    int index = 0;
    while (index < count && type != creators[index]->name()) ++index;
    EXPECT(index < count);
    run_job(*creators[index], gpu.get());
  }
} catch (const std::exception& error) {
  std::cerr << "failed: " << error.what() << '\n';
  return 1;
}

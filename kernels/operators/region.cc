// A list of steps as one operator: parsed once, planned once for each shape, and run often.
#include "kernels/operators/region.h"

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>

#include "kernels/device/memory.h"
#include "kernels/families/kernels.h"
#include "kernels/plan/survey.h"

namespace convpack {
namespace {

// With a little for padding and tables.
int64_t packed_bytes(const steps::Region& region) {
  int64_t bytes = 0;
  for (const steps::Step& step : region.steps) {
    if (const auto* constant = step.as<steps::Constant>())
      bytes += int64_t{constant->elements} * size_of(constant->type);
  }
  return bytes + bytes / 32;
}

class PackedConstants final : public plan::Constants {
 public:
  PackedConstants(const steps::Region& region, const cuda::Device* device)
      : slabs_(packed_bytes(region), device) {}

  const void* get(const Key& key, const Pack& pack) override {
    auto found = packed_.find(key);
    if (found == packed_.end()) found = packed_.emplace(key, slabs_.store(pack())).first;
    return found->second;
  }

  bool holds(const Key& key, const std::function<bool()>& test) override {
    auto found = answers_.find(key);
    if (found == answers_.end()) found = answers_.emplace(key, test()).first;
    return found->second;
  }

 private:
  // Keys are long, and a plan compares each with several.
  struct Order {
    bool operator()(const Key& a, const Key& b) const {
      return a.size() != b.size() ? a.size() < b.size()
                                  : std::memcmp(a.data(), b.data(), a.size() * sizeof(int)) < 0;
    }
  };

  Slabs slabs_;
  std::map<Key, const void*, Order> packed_;
  std::map<Key, bool, Order> answers_;
};

// For a plan that is only looked at.
struct NoConstants final : plan::Constants {
  const void* get(const Key&, const Pack&) override {
    alignas(plan::Address::kAlignment) static const char nothing[1] = {};
    return nothing;
  }

  bool holds(const Key&, const std::function<bool()>& test) override { return test(); }
};

// All of some tensors that a plan depends on.
using Signature = std::vector<int64_t>;

Signature signature_of(const std::vector<Tensor>& tensors) {
  Signature numbers;
  for (const auto& [data, shape, strides] : tensors) {
    numbers.insert(numbers.end(), {shape.rank, plan::Address::misalignment(data)});
    for (int axis = 0; axis < shape.rank; ++axis)
      numbers.insert(numbers.end(), {shape[axis], strides[axis]});
  }
  return numbers;
}

std::vector<SymbolicShape> shapes_of(const std::vector<Tensor>& tensors) {
  std::vector<SymbolicShape> shapes;
  for (const Tensor& tensor : tensors) shapes.push_back(tensor.shape.symbolic());
  return shapes;
}

// Without a GPU, plans are those of an H100, so that tests cover what users run.
cuda::Queue nominal_queue(const cuda::KernelChoice& choice) {
  return {cuda::nominal_devices()[0], nullptr, /*allow_tf32=*/true, choice};
}

// The CPU has no kernels to choose from.
cuda::KernelChoice choice_of_fusions() {
  cuda::KernelChoice choice;
  if (const char* without = std::getenv("CONVPACK_WITHOUT")) choice.without = without;
  return choice;
}

class RegionOperator final : public Operator {
 public:
  void visit_attributes(AttributeVisitor& visit) override { visit_each(visit, text_); }

  void prepare(const steps::Weights& weights) override {
    region_ = steps::Region::parse(text_.value, weights);
  }

  int input_count() const override { return region_.inputs.size(); }
  int output_count() const override { return region_.outputs.size(); }
  std::optional<Format> format(int position) const override { return edge(position).format; }
  bool is_nchw(int position) const override { return edge(position).rank == 4; }

  std::vector<SymbolicShape> output_shapes(
      const std::vector<SymbolicShape>& inputs) const override {
    const steps::Shapes shapes(region_, inputs);
    std::vector<SymbolicShape> outputs;
    for (int step : region_.outputs) outputs.push_back(shapes.symbolic(step));
    return outputs;
  }

  void run(DataType, const std::vector<Tensor>& inputs, Host& host,
           const cuda::Queue* queue) const override {
    const std::shared_ptr<Sized> sized = sized_for(inputs);
    std::vector<Tensor> edges = inputs;
    for (int index = 0; index < output_count(); ++index)
      edges.push_back(host.output(index, sized->shapes.of(region_.outputs[index])));
    const std::shared_ptr<plan::Runner> runner = runner_for(*sized, edges, host, queue);

    const plan::Plan& plan = runner->plan();
    plan::Pointers pointers;
    for (const Tensor& tensor : edges) pointers.push_back(static_cast<char*>(tensor.data));
    pointers.push_back(plan.scratch_bytes > 0 ? static_cast<char*>(host.scratch(plan.scratch_bytes))
                                              : nullptr);
    if (queue && !queue->choice.survey_file.empty())
      plan::survey(host.subject(), plan, sized->shapes, pointers, *queue);
    // Also after a survey, whose repeated launches add a residual more than once.
    runner->run(pointers, queue);
  }

  // One choice of kernel could not suit several convolutions.
  std::vector<int> tactics(DataType, const std::vector<Tensor>& inputs,
                           const std::vector<Tensor>& outputs) const override {
    std::vector<Tensor> edges = inputs;
    edges.insert(edges.end(), outputs.begin(), outputs.end());
    NoConstants constants;
    const plan::Plan plan = plan::make_plan(
        {region_, {region_, shapes_of(inputs)}, edges, nominal_queue(nominal_choice_), constants});
    std::vector<const Convolution*> convs;
    for (const plan::Launch& launch : plan.launches) {
      if (const auto* conv = std::get_if<Convolution>(&launch.problem)) convs.push_back(conv);
    }
    return convs.size() == 1 ? cuda::conv_tactics(*convs[0]) : std::vector<int>{};
  }

 private:
  static constexpr size_t kMostShapes = 32, kMostPlansOfAShape = 8;

  struct Sized {
    Signature inputs;
    steps::Shapes shapes;
    std::map<Signature, std::shared_ptr<plan::Runner>> runners;
  };

  const steps::Step& edge(int position) const {
    return region_.steps[position < input_count() ? region_.inputs[position]
                                                  : region_.outputs[position - input_count()]];
  }

  std::shared_ptr<Sized> sized_for(const std::vector<Tensor>& inputs) const {
    Signature signature = signature_of(inputs);
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(sizes_.begin(), sizes_.end(),
                                    [&](const auto& own) { return own->inputs == signature; });
    if (found != sizes_.end()) return sizes_.splice(sizes_.begin(), sizes_, found), *found;
    sizes_.emplace_front(new Sized{std::move(signature), {region_, shapes_of(inputs)}});
    if (sizes_.size() > kMostShapes) sizes_.pop_back();
    return sizes_.front();
  }

  std::shared_ptr<plan::Runner> runner_for(Sized& sized, const std::vector<Tensor>& edges,
                                           const Host& host, const cuda::Queue* queue) const {
    const cuda::Queue target = queue ? *queue : nominal_queue(nominal_choice_);
    const cuda::Device* device = queue ? &queue->device : nullptr;
    Signature signature = signature_of(edges);
    signature.insert(signature.end(),
                     {device ? device->id : -1, target.allow_tf32, target.choice.tactic});
    const std::lock_guard lock(mutex_);
    if (const auto found = sized.runners.find(signature); found != sized.runners.end())
      return found->second;
    PackedConstants& constants = constants_.try_emplace(device, region_, device).first->second;
    auto runner = std::make_shared<plan::Runner>(
        plan::make_plan({region_, sized.shapes, edges, target, constants}));
    if (logs_plans_)
      std::fprintf(stderr, "convpack: %s: %s\n", host.subject().c_str(),
                   describe(runner->plan(), target).c_str());
    if (sized.runners.size() == kMostPlansOfAShape) sized.runners.clear();
    return sized.runners[signature] = runner;
  }

  StringAttribute text_{"steps"};
  steps::Region region_;
  cuda::KernelChoice nominal_choice_ = choice_of_fusions();
  bool logs_plans_ = std::getenv("CONVPACK_LOG_PLANS") != nullptr;

  // Constants are never dropped: a graph that the host captured may still read them.
  mutable std::mutex mutex_;
  mutable std::map<const cuda::Device*, PackedConstants> constants_;
  mutable std::list<std::shared_ptr<Sized>> sizes_;  // From the most recent.
};

}  // namespace

OperatorType region_type() {
  return {"Region1", {}, make_operator<RegionOperator>, {DataType::kFloat32}};
}

std::string describe_plans(std::string_view text, const steps::Weights& weights,
                           const std::vector<int64_t>& sizes) {
  using Clock = std::chrono::steady_clock;
  const steps::Region region = steps::Region::parse(text, weights);
  const auto choice = cuda::KernelChoice::from_environment();
  const cuda::Queue queue = nominal_queue(choice);
  PackedConstants constants(region, nullptr);
  std::string plans;
  for (size_t next = 0, before = 1; next < sizes.size() && next != before;) {
    const auto start = Clock::now();
    std::vector<Tensor> edges;
    before = next;
    for (int step : region.inputs) {
      Shape shape;
      while (shape.rank < region.steps[step].rank)
        shape[shape.rank] = sizes.at(next++), ++shape.rank;
      edges.push_back({nullptr, shape});
    }
    const steps::Shapes shapes(region, shapes_of(edges));
    for (int step : region.outputs) edges.push_back({nullptr, shapes.of(step)});
    for (Tensor& tensor : edges) tensor = Tensor::contiguous(nullptr, tensor.shape);
    const plan::Plan plan = plan::make_plan({region, shapes, edges, queue, constants});
    const std::chrono::duration<double, std::micro> taken = Clock::now() - start;
    plans += (plans.empty() ? "" : ", ") + ("{\"microseconds\": " + std::to_string(taken.count())) +
             ", " + describe(plan, queue).substr(1);
  }
  return '[' + plans + ']';
}

}  // namespace convpack

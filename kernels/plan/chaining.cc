#include "kernels/plan/chaining.h"

#include <unordered_map>

#include "kernels/plan/choice/cost.h"

namespace convpack::plan {
namespace {

// It may have a shortcut.
Convolution* dense_convolution(Launch& launch) {
  auto* conv = std::get_if<Convolution>(&launch.problem);
  const bool is_plain = conv && (conv->variation == nullptr || (conv->shortcut() && !conv->next()));
  return is_plain && conv->groups == 1 ? conv : nullptr;
}

bool is_lone_pointwise(const Convolution& conv) {
  return conv.window.is_pointwise() && conv.epilogue.residual_place == Residual::kNone;
}

class Chainer {
 public:
  Chainer(std::vector<Launch>& launches, const Job& job) : launches_(launches), job_(job) {
    for (Launch& launch : launches) {
      launch.for_each_tensor([&](void*& pointer, bool is_written) {
        if (const auto address = Address::of(pointer)) reads_[address->buffer] += !is_written;
      });
    }
  }

  // Calls `use(writer, reader)` for convolutions of one type, of which the second has the first's
  // result as its `input_of`. Then drops the launches that were joined to others.
  template <class Input, class Use>
  void for_each_pair(const Input& input_of, const Use& use) {
    std::unordered_map<const void*, Launch*> writers;  // By the start of the result.
    for (Launch& launch : launches_) {
      const Convolution* conv = dense_convolution(launch);
      if (!conv) continue;
      const auto found = writers.find(input_of(*conv).data);
      const Convolution* first =
          found != writers.end() ? dense_convolution(*found->second) : nullptr;
      if (first && first->type == conv->type && first->epilogue.y == input_of(*conv))
        use(*found->second, launch);
      if (!is_joined(launch)) writers[conv->epilogue.y.data] = &launch;
    }
    launches_.erase(std::remove_if(launches_.begin(), launches_.end(), is_joined), launches_.end());
  }

  bool is_read_once(const Image& image) const {
    const int buffer = Address::of(image.data)->buffer;
    return buffer >= int(job_.edges.size()) && reads_.at(buffer) == 1;
  }

  // Gives `kept` the work of `other`, unless they are better apart. `between` passes between them.
  void join(Launch& kept, Launch& other, const Chained& chained, const Image& between) const {
    constexpr double kLeastGain = 0.95;
    constexpr int64_t kLeastBytes = 2 << 20;  // With fewer, no gain has been measured.
    const cuda::Queue& queue = job_.queue;
    const std::string& preferred = queue.choice.preferred_kernel;
    Convolution both = std::get<Convolution>(kept.problem);
    const int64_t bytes = int64_t{between.pixels()} * between.c * size_of(both.type);
    if (preferred.empty() && bytes < kLeastBytes) return;
    const auto variation = std::make_shared<Variation>(chained);
    both.variation = variation.get();
    if (both.shortcut()) both.epilogue.residual.data = nullptr;
    if (cuda::conv_candidates(both, queue).empty()) return;
    const cuda::ConvPlan kernel = cuda::choose_conv_plan(both, queue);
    const auto cost_of = [&](const Launch& launch) {
      return cuda::estimated_cost(launch.kernel, std::get<Convolution>(launch.problem),
                                  queue.device);
    };
    // The estimates take each launch by itself. A large residual leaves L2 while it waits.
    const bool is_evicted = !chained.next && bytes > queue.device.l2_bytes / 4;
    const double apart = cost_of(kept) + cost_of(other) +
                         is_evicted * 2 * cuda::pass_microseconds(between, both.type, queue.device);
    if (preferred.empty() ? cuda::estimated_cost(kernel, both, queue.device) > kLeastGain * apart
                          : preferred != kernel.name()) {
      return;
    }
    kept.problem = both, kept.variation = variation, kept.kernel = kernel;
    kept.steps.insert(kept.steps.end(), other.steps.begin(), other.steps.end());
    std::sort(kept.steps.begin(), kept.steps.end());
    other.steps.clear();
  }

 private:
  static bool is_joined(const Launch& launch) { return launch.steps.empty(); }

  std::vector<Launch>& launches_;
  const Job& job_;
  std::unordered_map<int, int> reads_;  // By the buffer.
};

}  // namespace

void chain_shortcuts(std::vector<Launch>& launches, const Job& job) {
  Chainer chainer(launches, job);
  const auto residual_of = [](const Convolution& conv) { return conv.epilogue.residual; };
  chainer.for_each_pair(residual_of, [&](Launch& writer, Launch& reader) {
    const auto& first = std::get<Convolution>(writer.problem);
    const Epilogue& epilogue = first.epilogue;
    const bool is_affine = epilogue.activation.is_identity() && epilogue.bytes.inner_scale == 0 &&
                           epilogue.bytes.lookup == nullptr;
    if (size_of(first.type) > 1 || !is_lone_pointwise(first) || !is_affine ||
        !chainer.is_read_once(epilogue.y)) {
      return;
    }
    Shortcut shortcut{first.x, first.window, first.weights, first.filter_stride, epilogue};
    shortcut.epilogue.y.data = nullptr;
    chainer.join(reader, writer, {shortcut}, epilogue.y);
  });
}

void chain_next_layers(std::vector<Launch>& launches, const Job& job) {
  Chainer chainer(launches, job);
  const auto x_of = [](const Convolution& conv) { return conv.x; };
  chainer.for_each_pair(x_of, [&](Launch& writer, Launch& reader) {
    const auto& next = std::get<Convolution>(reader.problem);
    if (!is_lone_pointwise(next) || !next.window.reads_each_pixel_once()) return;
    Chained chained = writer.variation ? std::get<Chained>(*writer.variation) : Chained{};
    chained.next = {next.weights, next.filter_stride, next.epilogue, chainer.is_read_once(next.x)};
    chainer.join(writer, reader, chained, next.x);
  });
}

}  // namespace convpack::plan

#include "kernels/plan/chaining.h"

#include <unordered_map>

#include "kernels/plan/choice/cost.h"

namespace convpack::plan {
namespace {

Convolution* plain_convolution(Launch& launch) {
  auto* conv = std::get_if<Convolution>(&launch.problem);
  return conv && conv->variation == nullptr && conv->groups == 1 ? conv : nullptr;
}

bool can_follow(const Convolution& second, const Convolution& first) {
  const auto& [h, w] = second.window;
  return second.type == first.type && second.x == first.epilogue.y &&
         second.window.is_pointwise() && h.stride == 1 && w.stride == 1 &&
         second.epilogue.residual_place == Residual::kNone;
}

// False if they are better apart.
bool join(Launch& first, const Launch& second, bool reads_alone, const cuda::Queue& queue) {
  constexpr double kLeastGain = 0.95;
  // Of the result between them. With fewer, no gain has been measured.
  constexpr int64_t kLeastBytes = 2 << 20;
  const auto& next = std::get<Convolution>(second.problem);
  const std::string& preferred = queue.choice.preferred_kernel;
  if (preferred.empty() && int64_t{next.x.pixels()} * next.x.c * size_of(next.type) < kLeastBytes)
    return false;
  Convolution both = std::get<Convolution>(first.problem);
  const double apart = cuda::estimated_cost(first.kernel, both, queue.device) +
                       cuda::estimated_cost(second.kernel, next, queue.device);
  const auto variation = std::make_shared<Variation>(
      NextLayer{next.weights, next.filter_stride, next.epilogue, reads_alone});
  both.variation = variation.get();
  if (cuda::conv_candidates(both, queue).empty()) return false;
  const cuda::ConvPlan kernel = cuda::choose_conv_plan(both, queue);
  if (preferred.empty() ? cuda::estimated_cost(kernel, both, queue.device) > kLeastGain * apart
                        : preferred != kernel.name()) {
    return false;
  }
  first.problem = both, first.variation = variation, first.kernel = kernel;
  first.steps.insert(first.steps.end(), second.steps.begin(), second.steps.end());
  std::sort(first.steps.begin(), first.steps.end());
  return true;
}

}  // namespace

void chain_launches(std::vector<Launch>& launches, const Job& job) {
  std::unordered_map<int, int> reads;  // By the buffer.
  for (Launch& launch : launches) {
    launch.for_each_tensor([&](void*& pointer, bool is_written) {
      if (const auto address = Address::of(pointer)) reads[address->buffer] += !is_written;
    });
  }
  std::unordered_map<const void*, size_t> writers;  // Into `kept`, by the start of the result.
  std::vector<Launch> kept;
  for (Launch& launch : launches) {
    if (const Convolution* conv = plain_convolution(launch)) {
      const auto found = writers.find(conv->x.data);
      const Convolution* first =
          found != writers.end() ? plain_convolution(kept[found->second]) : nullptr;
      if (first && can_follow(*conv, *first)) {
        const int buffer = Address::of(conv->x.data)->buffer;
        const bool reads_alone = buffer >= int(job.edges.size()) && reads[buffer] == 1;
        if (join(kept[found->second], launch, reads_alone, job.queue)) continue;
      }
      writers[conv->epilogue.y.data] = kept.size();
    }
    kept.push_back(std::move(launch));
  }
  launches = std::move(kept);
}

}  // namespace convpack::plan

#include "kernels/plan/survey.h"

#include <fstream>
#include <map>

#include "kernels/plan/choice/tuning.h"

namespace convpack::plan {
namespace {

std::string nanoseconds(const Launch& launch, const cuda::Queue& queue) {
  return std::to_string(
      std::lround(1000 * cuda::microseconds_per_launch(queue.stream, [&](int, cudaStream_t stream) {
                    const cuda::Queue own{queue.device, stream, queue.allow_tf32, queue.choice};
                    issue(launch, &own);
                  })));
}

// From the lowest estimate up.
std::string time_candidates(Launch launch, const Convolution& conv, const cuda::Queue& queue) {
  std::vector<cuda::ConvPlan> candidates = cuda::ranked_candidates(conv, queue);
  if (conv.partial_means.data != nullptr) {
    // Another family would cost the plan more than its own time. Other pieces need other room.
    const auto is_other = [&](const auto& own) { return own.path != launch.kernel.path; };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), is_other),
                     candidates.end());
    std::get<Convolution>(launch.problem).partial_means = {};
  }
  candidates.resize(std::min<size_t>(candidates.size(), queue.choice.survey_candidates));
  std::string times;
  for (const cuda::ConvPlan& kernel : candidates) {
    launch.kernel = kernel;
    times += (times.empty() ? "\"" : ", \"") + kernel.name() + "\": " + nanoseconds(launch, queue);
  }
  return times;
}

}  // namespace

void survey(const std::string& subject, const Plan& plan, const steps::Shapes& shapes,
            const Pointers& pointers, const cuda::Queue& queue) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::map<std::string, std::string> trials;  // Most of a network's layers repeat.
  std::string times;
  for (const Launch& planned : plan.launches) {
    const Launch launch = bound(plan, planned, pointers);
    times += (times.empty() ? "[" : ", [") + nanoseconds(launch, queue) + ", {";
    if (const auto* conv = std::get_if<Convolution>(&launch.problem)) {
      const auto [entry, is_new] = trials.try_emplace(cuda::problem_text(*conv, queue));
      if (is_new) entry->second = time_candidates(launch, *conv, queue);
      times += entry->second;
    }
    times += "}]";
  }
  std::ofstream file(queue.choice.survey_file, std::ios::app);
  file << subject << "\t{\"plan\": " << describe(plan, queue, "") << ", \"times\": [" << times
       << "], \"shapes\": [";
  for (int step = 0; step < shapes.count(); ++step)
    file << (step ? ", " : "") << shapes.symbolic(step);
  if (!(file << "]}" << std::endl))
    throw std::runtime_error("cannot write " + queue.choice.survey_file);
}

}  // namespace convpack::plan

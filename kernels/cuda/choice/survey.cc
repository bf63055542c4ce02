#include "kernels/cuda/choice/survey.h"

#include <fstream>
#include <map>
#include <memory>
#include <mutex>

#include "kernels/cuda/support/check.h"

namespace convpack::cuda {
namespace {

constexpr int kLaunches = 8, kReplays = 3, kRounds = 2;

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return {event, cudaEventDestroy};
}

Owned<cudaGraphExec_t> capture(cudaStream_t stream, const std::function<void(int)>& launch) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  try {
    for (int i = 0; i < kLaunches; ++i) launch(i);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
  const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t replay = nullptr;
  check(cudaGraphInstantiate(&replay, graph, 0));
  return {replay, cudaGraphExecDestroy};
}

}  // namespace

float microseconds_per_launch(CUstream_st* stream, const std::function<void(int)>& launch) {
  const auto graph = capture(stream, launch);
  const auto start = make_event(), stop = make_event();
  float least = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    // The GPU is busy with this one while the host queues the rest.
    check(cudaGraphLaunch(graph.get(), stream));
    check(cudaEventRecord(start.get(), stream));
    for (int i = 0; i < kReplays; ++i) check(cudaGraphLaunch(graph.get(), stream));
    check(cudaEventRecord(stop.get(), stream));
    check(cudaEventSynchronize(stop.get()));
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
    least = std::min(least, milliseconds);
  }
  return 1000 * least / (kLaunches * kReplays);
}

void survey(const std::string& subject, const Queue& queue,
            const std::function<void(const Queue&)>& run) {
  KernelChoice choice = queue.choice;
  const Queue trial{queue.device, queue.stream, queue.allow_tf32, choice};
  const auto timed = [&] {
    return '\t' + std::to_string(std::lround(
                      1000 * microseconds_per_launch(queue.stream, [&](int) { run(trial); })));
  };
  std::vector<ChoiceRecord> records;
  choice.records = &records;
  run(trial);
  choice.records = nullptr;

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::string line = subject + timed();
  if (records.size() == 1) {
    auto& [problem, kernel, candidates] = records[0];
    line += '\t' + problem + '\t' + kernel;
    // Most of a network's layers repeat.
    static std::map<std::pair<std::string, std::string>, std::string> trials;
    std::string& times = trials[{choice.survey_file, problem}];
    candidates.resize(times.empty() ? std::min<size_t>(candidates.size(), choice.survey_candidates)
                                    : 0);
    for (const std::string& name : candidates) {
      choice.preferred_kernel = name;
      times += '\t' + name + timed();
    }
    line += times;
  }
  if (!(std::ofstream(choice.survey_file, std::ios::app) << line << std::endl)) {
    throw std::runtime_error("cannot write " + choice.survey_file);
  }
}

}  // namespace convpack::cuda

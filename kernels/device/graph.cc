#include "kernels/device/graph.h"

#include <algorithm>
#include <cmath>

namespace convpack::cuda {
namespace {

Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return Owned<cudaEvent_t>(event);
}

}  // namespace

Owned<cudaStream_t> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Owned<cudaStream_t>(stream);
}

Owned<cudaGraphExec_t> capture(const std::function<void(cudaStream_t)>& issue) {
  const BesideCaptures scope;
  const Owned<cudaStream_t> stream = make_stream();
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed));
  try {
    issue(stream.get());
  } catch (...) {
    if (cudaStreamEndCapture(stream.get(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream.get(), &graph));
  const Owned<cudaGraph_t> owner(graph);
  cudaGraphExec_t replay = nullptr;
  check(cudaGraphInstantiate(&replay, graph, 0));
  return Owned<cudaGraphExec_t>(replay);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

Frontier frontier_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* edges = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count));
#else
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count));
#endif
  return {nodes, nodes + count};
}

void set_frontier(cudaStream_t stream, Frontier nodes) {
  constexpr auto kReplace = cudaStreamSetCaptureDependencies;
#if CUDART_VERSION >= 13000
  check(cudaStreamUpdateCaptureDependencies(stream, nodes.data(), nullptr, nodes.size(), kReplace));
#else
  check(cudaStreamUpdateCaptureDependencies(stream, nodes.data(), nodes.size(), kReplace));
#endif
}

float microseconds_per_launch(cudaStream_t stream,
                              const std::function<void(int, cudaStream_t)>& issue) {
  constexpr int kLaunches = 8, kReplays = 3, kRounds = 2;
  const auto graph = capture([&](cudaStream_t own) {
    for (int i = 0; i < kLaunches; ++i) issue(i, own);
  });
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

}  // namespace convpack::cuda

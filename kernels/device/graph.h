// CUDA graphs, of our own and of the host's.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kernels/device/check.h"

namespace convpack::cuda {

// While any thread captures, CUDA refuses allocations and waits unless the caller vouches for them.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Destroy {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  void operator()(cudaGraph_t graph) const { cudaGraphDestroy(graph); }
  void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

// It waits for no other stream.
Owned<cudaStream_t> make_stream();

// Of what `issue` queues on the stream that it is given.
Owned<cudaGraphExec_t> capture(const std::function<void(cudaStream_t)>& issue);

bool is_capturing(cudaStream_t stream);

// The nodes that the next launch on a capturing stream comes after.
using Frontier = std::vector<cudaGraphNode_t>;
Frontier frontier_of(cudaStream_t stream);
void set_frontier(cudaStream_t stream, Frontier nodes);

// Of one call of `issue`, which gets the call's number and a stream. It runs in a graph, so that
// the host's time does not count. Unlike all other work on a stream, this waits for the GPU.
float microseconds_per_launch(cudaStream_t stream,
                              const std::function<void(int, cudaStream_t)>& issue);

}  // namespace convpack::cuda

// Runs a plan. It decides nothing: it fills in addresses, and launches.
#pragma once

#include <list>
#include <mutex>

#include "kernels/device/graph.h"
#include "kernels/plan/plan.h"

namespace convpack::plan {

// The region's inputs, its outputs, and then its scratch memory.
using Pointers = std::vector<char*>;

// With real addresses.
Launch bound(const Plan& plan, const Launch& launch, const Pointers& pointers);

void issue(const Launch& launch, const cuda::Queue* queue);

class Runner {
 public:
  explicit Runner(Plan plan);

  const Plan& plan() const { return plan_; }

  // Any number of threads may call it at once, each with scratch memory of its own.
  void run(const Pointers& pointers, const cuda::Queue* queue);

 private:
  struct Replay {
    Pointers pointers;
    cuda::Owned<cudaGraphExec_t> graph;
  };

  void issue_in_order(const Pointers& pointers, const cuda::Queue* queue) const;
  void issue_to_capture(const Pointers& pointers, const cuda::Queue& queue) const;
  bool replay(const Pointers& pointers, const cuda::Queue& queue);

  const Plan plan_;
  bool gains_by_replay_;
  std::mutex mutex_;
  std::list<Replay> replays_;  // From the most recent.
};

}  // namespace convpack::plan

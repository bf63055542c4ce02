#include "kernels/plan/runner.h"

#include "kernels/families/support/sweep.h"
#include "kernels/launch.h"

namespace convpack::plan {

Launch bound(const Plan& plan, const Launch& launch, const Pointers& pointers) {
  Launch own{launch.problem, nullptr, launch.kernel};
  if (launch.variation) {
    own.variation = std::make_shared<Variation>(*launch.variation);
    std::get<Convolution>(own.problem).variation = own.variation.get();
  }
  own.for_each_tensor([&](void*& pointer, bool) {
    const std::optional<Address> address = Address::of(pointer);
    if (!address) return;
    const bool is_edge = size_t(address->buffer) + 1 < pointers.size();
    char* start =
        is_edge ? pointers[address->buffer] : pointers.back() + plan.offsets[address->buffer];
    pointer = start + (address->offset - is_edge * Address::misalignment(start));
  });
  return own;
}

void issue(const Launch& own, const cuda::Queue* queue) {
  const auto* conv = std::get_if<Convolution>(&own.problem);
  conv&& queue ? cuda::run_conv_plan(own.kernel, *conv, *queue) : launch(own.problem, queue);
}

namespace {

// Issues each launch of one run once.
class Issuer {
 public:
  Issuer(const Plan& plan, const Pointers& pointers, const cuda::Queue* queue)
      : plan_(plan), pointers_(pointers), queue_(queue), went_backwards_(plan.launches.size()) {}

  void operator()(int index) {
    const Launch& launch = plan_.launches[index];
    bool& latest = cuda::Sweep::latest_went_backwards();
    if (launch.sweeps_against) latest = went_backwards_[*launch.sweeps_against];
    issue(bound(plan_, launch, pointers_), queue_);
    went_backwards_[index] = latest;
  }

 private:
  const Plan& plan_;
  const Pointers& pointers_;
  const cuda::Queue* queue_;
  std::vector<bool> went_backwards_;
};

}  // namespace

Runner::Runner(Plan plan) : plan_(std::move(plan)), gains_by_replay_(plan_.launches.size() > 2) {
  // A norm in training allocates, and in a graph that would hold memory of its own.
  for (const Launch& launch : plan_.launches) {
    const auto* norm = std::get_if<Normalization>(&launch.problem);
    if (norm && norm->epsilon) gains_by_replay_ = false;
  }
}

void Runner::run(const Pointers& pointers, const cuda::Queue* queue) {
  if (queue && (plan_.overlaps || gains_by_replay_)) {
    if (cuda::is_capturing(queue->stream)) return issue_to_capture(pointers, *queue);
    if (gains_by_replay_ && replay(pointers, *queue)) return;
  }
  issue_in_order(pointers, queue);
}

// Without a GPU, branches run in the reverse of their order, so that tests see a missing wait.
void Runner::issue_in_order(const Pointers& pointers, const cuda::Queue* queue) const {
  Issuer issue_launch(plan_, pointers, queue);
  std::vector<bool> done(plan_.launches.size());
  const std::function<void(int)> complete = [&](int index) {
    if (done[index]) return;
    done[index] = true;
    for (int source : plan_.launches[index].after) complete(source);
    issue_launch(index);
  };
  const int count = done.size();
  for (int i = 0; i < count; ++i) complete(plan_.overlaps && !queue ? count - 1 - i : i);
}

void Runner::issue_to_capture(const Pointers& pointers, const cuda::Queue& queue) const {
  if (!plan_.overlaps) return issue_in_order(pointers, &queue);
  const cuda::Frontier start = cuda::frontier_of(queue.stream);
  Issuer issue_launch(plan_, pointers, &queue);
  std::vector<cuda::Frontier> ends;
  std::vector<bool> is_awaited(plan_.launches.size());
  for (const Launch& launch : plan_.launches) {
    cuda::Frontier sources = launch.after.empty() ? start : cuda::Frontier{};
    for (int source : launch.after) {
      sources.insert(sources.end(), ends[source].begin(), ends[source].end());
      is_awaited[source] = true;
    }
    cuda::set_frontier(queue.stream, sources);
    issue_launch(ends.size());
    ends.push_back(cuda::frontier_of(queue.stream));
  }
  cuda::Frontier last;
  for (size_t index = 0; index < ends.size(); ++index) {
    if (!is_awaited[index]) last.insert(last.end(), ends[index].begin(), ends[index].end());
  }
  cuda::set_frontier(queue.stream, last);
}

// A graph holds addresses, so one is made only for those that have come before.
bool Runner::replay(const Pointers& pointers, const cuda::Queue& queue) {
  constexpr size_t kMostRemembered = 8;
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(replays_.begin(), replays_.end(),
                                  [&](const Replay& own) { return own.pointers == pointers; });
  if (found == replays_.end()) {
    if (replays_.size() == kMostRemembered) replays_.pop_back();
    replays_.push_front({pointers});
    return false;
  }
  replays_.splice(replays_.begin(), replays_, found);
  if (!found->graph) {
    found->graph = cuda::capture([&](cudaStream_t stream) {
      issue_to_capture(pointers, {queue.device, stream, queue.allow_tf32, queue.choice});
    });
  }
  cuda::check(cudaGraphLaunch(found->graph.get(), queue.stream));
  return true;
}

}  // namespace convpack::plan

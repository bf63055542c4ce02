// Every element of a buffer is written once, so a launch waits only for the writers of what it
// reads.
#include "kernels/plan/schedule.h"

#include <bitset>
#include <list>

namespace convpack::plan {
namespace {

constexpr int kMostOverlapping = 1024;  // Launches. The search is quadratic.
constexpr int64_t kBufferAlignment = 256;

using LaunchSet = std::bitset<kMostOverlapping>;

struct Buffer {
  std::vector<int> writers, users;
};

// Fills in `after`, without what other waits imply. Gives all that each launch comes after.
std::vector<LaunchSet> order_launches(Plan& plan, const std::vector<Buffer>& buffers) {
  std::vector<LaunchSet> ancestors(plan.launches.size());
  for (int index = 0; index < int(ancestors.size()); ++index) {
    Launch& launch = plan.launches[index];
    LaunchSet sources;
    launch.for_each_tensor([&](void*& pointer, bool is_written) {
      if (const auto address = Address::of(pointer); address && !is_written) {
        for (int writer : buffers[address->buffer].writers) sources[writer] = true;
      }
    });
    for (int source = index - 1; source >= 0; --source) {
      if (!sources[source] || ancestors[index][source]) continue;
      launch.after.push_back(source);
      (ancestors[index] |= ancestors[source])[source] = true;
    }
    plan.overlaps = plan.overlaps || (index > 0 && !ancestors[index][index - 1]);
  }
  return ancestors;
}

// The buffer of a residual that the only writer of buffer `id` may overwrite, if it is dead by
// then. These kernels have read a residual before they write its result, and write that once.
std::optional<int> residual_under(const Plan& plan, const std::vector<Buffer>& buffers, int id) {
  const Buffer& buffer = buffers[id];
  const Launch& writer = plan.launches[buffer.users.front()];
  const auto* conv = std::get_if<Convolution>(&writer.problem);
  const cuda::ConvPath path = writer.kernel.path;
  if (buffer.writers != std::vector{buffer.users.front()} || !conv ||
      !(writer.kernel.uses_warpgroups() || path == cuda::ConvPath::kHalo ||
        path == cuda::ConvPath::kResident)) {
    return std::nullopt;
  }
  Image residual = conv->epilogue.residual;
  const auto address = Address::of(std::exchange(residual.data, Address{id, 0}.pointer()));
  const bool is_alike = address && address->offset == 0 && residual == conv->epilogue.y;
  return is_alike ? std::optional(address->buffer) : std::nullopt;
}

}  // namespace

void schedule(Plan& plan, const std::vector<int64_t>& buffer_bytes, int edges, bool may_overlap,
              bool may_overwrite) {
  std::vector<Buffer> buffers(buffer_bytes.size());
  std::vector<int> by_first_use;
  for (int index = 0; index < int(plan.launches.size()); ++index) {
    plan.launches[index].for_each_tensor([&](void*& pointer, bool is_written) {
      const auto address = Address::of(pointer);
      if (!address) return;
      Buffer& buffer = buffers[address->buffer];
      if (buffer.users.empty() && address->buffer >= edges) by_first_use.push_back(address->buffer);
      buffer.users.push_back(index);
      if (is_written) buffer.writers.push_back(index);
    });
  }
  std::vector<LaunchSet> ancestors;
  if (may_overlap && plan.launches.size() <= kMostOverlapping)
    ancestors = order_launches(plan, buffers);

  const auto is_done_before = [&](const Buffer& old, const Buffer& next) {
    if (old.users.back() >= next.users.front()) return false;
    for (int writer : next.writers) {
      for (int user : old.users) {
        if (plan.overlaps && !ancestors[writer][user]) return false;
      }
    }
    return true;
  };
  const auto ends_in = [&](const Buffer& old, int last) {
    const auto is_earlier = [&](int user) {
      return user < last && (!plan.overlaps || ancestors[last][user]);
    };
    return old.users.back() == last &&
           std::all_of(old.users.begin(), old.users.end() - 1, is_earlier);
  };
  // The lowest free place, which is also the likeliest to be in L2 still.
  std::list<int> placed;  // By offset.
  plan.offsets.assign(buffers.size(), 0);
  for (int id : by_first_use) {
    const int64_t bytes = round_up(buffer_bytes[id], kBufferAlignment);
    int64_t& offset = plan.offsets[id];
    if (!plan.overlaps)
      placed.remove_if([&](int other) { return is_done_before(buffers[other], buffers[id]); });
    // Better still is the place of its residual: the two then take half as much of L2.
    const auto under = may_overwrite ? residual_under(plan, buffers, id) : std::nullopt;
    const bool overwrites = under && *under >= edges && buffer_bytes[*under] == buffer_bytes[id] &&
                            ends_in(buffers[*under], buffers[id].users.front());
    if (overwrites) offset = plan.offsets[*under];
    for (int other : placed) {
      if (overwrites || plan.offsets[other] >= offset + bytes) break;
      if (!is_done_before(buffers[other], buffers[id]))
        offset =
            std::max(offset, round_up(plan.offsets[other] + buffer_bytes[other], kBufferAlignment));
    }
    placed.insert(std::find_if(placed.begin(), placed.end(),
                               [&](int other) { return plan.offsets[other] > offset; }),
                  id);
    plan.scratch_bytes = std::max(plan.scratch_bytes, offset + bytes);
    require(plan.scratch_bytes < int64_t{1} << Address::kOffsetBits, "its tensors are too large");
  }
}

void choose_sweeps(Plan& plan, const std::vector<int64_t>& buffer_bytes, int64_t l2_bytes) {
  std::vector<std::optional<int>> latest_users(buffer_bytes.size());
  std::vector<int64_t> traffic_until;  // The end of each launch.
  int64_t traffic = 0;
  for (Launch& launch : plan.launches) {
    const int64_t before = traffic;
    int64_t largest = 0;
    std::vector<int> used;
    launch.for_each_tensor([&](void*& pointer, bool is_written) {
      const auto address = Address::of(pointer);
      if (!address) return;
      const int64_t bytes = buffer_bytes[address->buffer];
      const std::optional<int> user = latest_users[address->buffer];
      if (!is_written && user && before - traffic_until[*user] < l2_bytes && bytes > largest)
        largest = bytes, launch.sweeps_against = user;
      traffic += bytes, used.push_back(address->buffer);
    });
    for (int buffer : used) latest_users[buffer] = traffic_until.size();
    traffic_until.push_back(traffic);
  }
}

}  // namespace convpack::plan

// From a region's steps and its tensors' shapes to a list of launches. Nothing here touches a GPU.
#pragma once

#include <functional>
#include <memory>

#include "kernels/plan/choice/candidates.h"
#include "kernels/problem/problem.h"
#include "kernels/steps/shapes.h"

namespace convpack::plan {

// Packed weights and tables, which all plans of a region share.
class Constants {
 public:
  using Key = std::vector<int>;
  using Pack = std::function<std::vector<char>()>;

  // Calls `pack` only for a new key. The result is aligned to 64 bytes, where kernels can read it.
  virtual const void* get(const Key& key, const Pack& pack) = 0;

  // The same for a question about the weights.
  virtual bool holds(const Key& key, const std::function<bool()>& test) = 0;

 protected:
  ~Constants() = default;
};

// A plan is made before its tensors have memory. Their addresses are a buffer and an offset.
struct Address {
  static constexpr uint64_t kMark = uint64_t{1} << 63;
  static constexpr int kOffsetBits = 46, kMaxBuffers = 1 << 17;

  // As much of a real address as can decide between kernels.
  static constexpr int kAlignment = 64;

  static int64_t misalignment(const void* real) {
    return reinterpret_cast<uintptr_t>(real) % kAlignment;
  }

  static std::optional<Address> of(const void* pointer) {
    const auto bits = reinterpret_cast<uint64_t>(pointer) ^ kMark;
    if (bits & kMark) return std::nullopt;
    return Address{int(bits >> kOffsetBits), int64_t(bits % (uint64_t{1} << kOffsetBits))};
  }

  char* pointer() const {
    return reinterpret_cast<char*>(kMark | uint64_t(buffer) << kOffsetBits | offset);
  }

  int buffer;
  int64_t offset;
};

struct Launch {
  // Calls `visit(pointer, is_written)` for each tensor that may lie in a buffer.
  void for_each_tensor(const std::function<void(void*&, bool)>& visit);

  Problem problem;
  std::shared_ptr<Variation> variation;  // That of a convolution.
  cuda::ConvPlan kernel{};               // Likewise.
  std::vector<int> steps;                // That it works for.
  std::vector<int> after;                // The launches that it must wait for, if branches overlap.
  std::optional<int> sweeps_against;     // An earlier launch, or else the latest. See Sweep.
};

struct Plan {
  std::vector<Launch> launches;

  // The first buffers are the region's inputs and outputs. The rest lie in the scratch memory.
  std::vector<int64_t> offsets;
  int64_t scratch_bytes = 0;
  bool overlaps = false;
};

struct Job {
  const steps::Region& region;
  const steps::Shapes& shapes;
  const std::vector<Tensor>& edges;  // The inputs, and then the outputs.
  const cuda::Queue& queue;          // Its stream is not used.
  Constants& constants;
};

Plan make_plan(const Job& job);

const char* kind_of(const Problem& problem);

// As JSON.
std::string describe(const Plan& plan, const cuda::Queue& queue, const char* line_end = "\n");

}  // namespace convpack::plan

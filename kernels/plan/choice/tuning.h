// The choices that `convpack bench --tune` stored. docs/usage.md describes the file.
#pragma once

#include <atomic>
#include <memory>
#include <unordered_map>

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// All of a convolution that bears on its kernels' speed, as one line. It keys the file, so the text
// for a given problem never changes.
std::string problem_text(const Convolution& conv, const Queue& queue);

// Empty if the environment names no place for it.
std::string tuning_path();

class Tuning {
 public:
  // Null if there is no such file, or, after a warning, if it cannot be used.
  static std::shared_ptr<const Tuning> load(const std::string& path);

  // Null if the file has no entry for this problem on this GPU, or a stale one.
  const ConvPlan* pick(const std::vector<ConvPlan>& candidates, const Convolution& conv,
                       const Queue& queue, const std::vector<std::string>& aliases) const;

 private:
  // What is wrong with the text; empty if nothing is.
  std::string read(std::istream& file);

  std::string path_;
  std::unordered_map<std::string, std::string> kernels_;  // By GPU and problem.
  mutable std::atomic<bool> warned_{false};
};

}  // namespace convpack::cuda

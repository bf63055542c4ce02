#include <chrono>
#include <cstdlib>
#include <string_view>

#include "kernels/plan/choice/tuning.h"

namespace convpack::cuda {
namespace {

std::shared_ptr<const Tuning> recent_tuning(const std::string& path) {
  using Clock = std::chrono::steady_clock;
  thread_local std::string seen_path;
  thread_local Clock::time_point stale_at;
  thread_local std::shared_ptr<const Tuning> seen;
  if (const auto now = Clock::now(); now >= stale_at || path != seen_path)
    seen = Tuning::load(path), seen_path = path, stale_at = now + std::chrono::seconds(1);
  return seen;
}

}  // namespace

const std::vector<Device>& nominal_devices() {
  static const auto& devices = *new std::vector<Device>{
      {-1, 90, true, true, 8, 132, 227 << 10, 228 << 10, 50 << 20, "GPU"},
      {-2, 80, false, false, 1, 108, 99 << 10, 164 << 10, 40 << 20, "GPU"}};
  return devices;
}

bool environment_allows_tf32() {
  static const char* const setting = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool allowed = setting == nullptr || std::string_view(setting) != "0";
  return allowed;
}

KernelChoice KernelChoice::from_environment(Age tuning_age) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
  };
  return {/*tactic=*/0,
          variable("CONVPACK_PREFER_KERNEL"),
          tuning_age == kFresh ? Tuning::load(tuning_path()) : recent_tuning(tuning_path()),
          std::getenv("CONVPACK_LOG_KERNELS") != nullptr,
          variable("CONVPACK_SURVEY"),
          std::atoi(variable("CONVPACK_SURVEY_CANDIDATES")),
          variable("CONVPACK_WITHOUT")};
}

}  // namespace convpack::cuda

#include <cstdlib>
#include <string_view>

#include "kernels/cuda/choice/tuning.h"

namespace convpack::cuda {

bool environment_allows_tf32() {
  static const char* const setting = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool allowed = setting == nullptr || std::string_view(setting) != "0";
  return allowed;
}

KernelChoice KernelChoice::from_environment() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
  };
  return {/*tactic=*/0,
          variable("CONVPACK_PREFER_KERNEL"),
          Tuning::load(tuning_path()),
          std::getenv("CONVPACK_LOG_KERNELS") != nullptr,
          variable("CONVPACK_SURVEY"),
          std::atoi(variable("CONVPACK_SURVEY_CANDIDATES"))};
}

}  // namespace convpack::cuda

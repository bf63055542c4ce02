#include <cstdlib>
#include <string_view>

#include "kernels/cuda/queue.h"

namespace convpack::cuda {

bool environment_allows_tf32() {
  static const char* const setting = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool allowed = setting == nullptr || std::string_view(setting) != "0";
  return allowed;
}

KernelChoice KernelChoice::from_environment() {
  const char* preferred = std::getenv("CONVPACK_PREFER_KERNEL");
  return {/*tactic=*/0, preferred ? preferred : "", std::getenv("CONVPACK_LOG_KERNELS") != nullptr};
}

}  // namespace convpack::cuda

#pragma once

#include <sstream>
#include <stdexcept>

namespace convpack {

// Adapters catch this, add the node's name, and hand the message to their runtime.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace convpack

// ONNX Runtime's C API, with failures as exceptions. Its C++ wrapper would ask for the header's
// version, which older runtimes refuse.
#pragma once

#include <onnxruntime_c_api.h>

#include <atomic>
#include <stdexcept>
#include <string>

namespace convpack::ort {

constexpr uint32_t kApiVersion = 18;

// Of the runtime that registered the library. What is newer than kApiVersion must ask it first.
inline std::atomic<int> runtime_version{kApiVersion};

inline void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

// No exception may cross into the runtime.
template <class Function>
OrtStatus* as_status(const OrtApi& api, const std::string& subject, Function&& function) noexcept {
  try {
    function();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, (subject + ": " + error.what()).c_str());
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, (subject + ": " + error.what()).c_str());
  }
}

}  // namespace convpack::ort

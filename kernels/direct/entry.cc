// The C door for convpack.ops. It is private to the Python package, which ships with the library.
#include <map>
#include <string_view>

#include "kernels/device/check.h"
#include "kernels/device/driver.h"
#include "kernels/direct/reader.h"
#include "kernels/problem/shift_attributes.h"

namespace convpack::direct {
namespace {

Result cleared_result(Context& context, Reader& in) {
  const Result result = in.result();
  if (result.peak != nullptr) context.clear(result.peak, sizeof(float));
  return result;
}

struct ShiftLayer {
  ShiftLayer(Reader& in, const Array& x) {
    ShiftAttributes attributes;
    attributes.visit(in);
    attributes.check();
    map = attributes.bind(x);
    layer = {{{}, {attributes.window().h}, {attributes.window().w}}, 1, &map};
  }

  Variation map;
  Layer layer;
};

using Call = void(Context& context, Reader& in);

const std::map<std::string_view, Call*>& calls() {
  static const std::map<std::string_view, Call*> all = {
      {"conv",
       [](Context& context, Reader& in) {
         const Array x = in.array(), weights = in.array(), bias = in.array();
         const Result y = cleared_result(context, in);
         const Layer layer = in.layer();
         convolve(context, layer, x, weights, bias, y, in.pointer<double>());
       }},
      {"conv_input_gradient",
       [](Context& context, Reader& in) {
         const Array dy = in.array(), weights = in.array();
         const Result dx = cleared_result(context, in);
         const Layer layer = in.layer();
         input_gradient(context, layer, dy, weights, dx, in.pointer<double>());
       }},
      {"conv_weight_gradient",
       [](Context& context, Reader& in) {
         const Array x = in.array(), dy = in.array();
         const Result dw = cleared_result(context, in);
         weight_gradient(context, in.layer(), x, dy, dw);
       }},
      {"shift_conv",
       [](Context& context, Reader& in) {
         const Array x = in.array(), weights = in.array(), bias = in.array(), y = in.array();
         shift_convolve(context, ShiftLayer(in, x).layer, x, weights, bias, y);
       }},
      {"shift_conv_input_gradient",
       [](Context& context, Reader& in) {
         const Array dy = in.array(), weights = in.array(), dx = in.array();
         shift_input_gradient(context, ShiftLayer(in, dx).layer, dy, weights, dx);
       }},
      {"shift_conv_weight_gradient",
       [](Context& context, Reader& in) {
         const Array x = in.array(), dy = in.array(), dw = in.array();
         shift_weight_gradient(context, ShiftLayer(in, x).layer, x, dy, {dw});
       }},
      {"channel_sums",
       [](Context& context, Reader& in) {
         const Array x = in.array();
         channel_sums(context, x, in.pointer<double>());
       }},
      {"batch_norm",
       [](Context& context, Reader& in) {
         const Array x = in.array(), y = in.array();
         const Norm norm = in.norm();
         batch_norm(context, norm, x, in.pointer<double>(), y);
       }},
      {"batch_norm_gradient",
       [](Context& context, Reader& in) {
         const Array x = in.array(), dy = in.array(), dx = in.array();
         const Norm norm = in.norm();
         void* dgamma = in.pointer();
         batch_norm_gradient(context, norm, x, dy, dx, dgamma, in.pointer());
       }},
      {"pool",
       [](Context& context, Reader& in) {
         const Array x = in.array();
         const Result y = cleared_result(context, in);
         pool(context, in.pool(), x, y);
       }},
      {"pool_gradient",
       [](Context& context, Reader& in) {
         const Array x = in.array(), dy = in.array(), dx = in.array();
         pool_gradient(context, in.pool(), x, dy, {dx});
       }},
      {"add",
       [](Context& context, Reader& in) {
         const Array x = in.array();
         scale_and_add(context, x, cleared_result(context, in));
       }},
      {"wait", [](Context&, Reader&) {}},  // Only makes the stream follow the others.
      {"embedding",
       [](Context& context, Reader& in) {
         const Array table = in.array();
         const Result y = cleared_result(context, in);
         look_up(context, table, in.indices(), y);
       }},
      {"embedding_gradient",
       [](Context& context, Reader& in) {
         const Array dy = in.array();
         const Result table = cleared_result(context, in);
         lookup_gradient(context, dy, in.indices(), table);
       }},
  };
  return all;
}

// Work that is queued on `stream` from now on comes after what `other` has so far.
void wait_for(cudaStream_t other, cudaStream_t stream) {
  cudaEvent_t event;
  cuda::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  cudaError_t status = cudaEventRecord(event, other);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(stream, event);
  cudaEventDestroy(event);
  cuda::check(status);
}

void run(std::string_view name, Reader in, Context::Allocator* allocator) {
  Call* call = calls().at(name);
  const int device = in.integer();
  auto* stream = in.pointer<CUstream_st>();
  void* lent = in.pointer();
  const int64_t lent_bytes = in.word();
  const bool allow_tf32 = in.integer() != 0 && cuda::environment_allows_tf32();
  std::vector<int64_t> other_streams;
  in("", other_streams);
  if (device < 0) {
    Context context(nullptr);
    return call(context, in);
  }
  const std::string obstacle = cuda::installed_driver().obstacle();
  if (!obstacle.empty()) throw std::runtime_error(obstacle);
  const cuda::DeviceScope scope(device);
  for (int64_t other : other_streams) wait_for(reinterpret_cast<cudaStream_t>(other), stream);
  const auto choice = cuda::KernelChoice::from_environment(cuda::KernelChoice::kRecent);
  const cuda::Queue queue{cuda::device_with_id(device), stream, allow_tf32, choice};
  Context context(&queue, allocator);
  context.lend(lent, lent_bytes);
  call(context, in);
}

}  // namespace
}  // namespace convpack::direct

// Gives null, or else what went wrong.
extern "C" __attribute__((visibility("default"))) const char* convpack_private_call(
    const char* name, const int64_t* words, const double* reals,
    convpack::direct::Context::Allocator* allocator) noexcept {
  thread_local std::string message;
  try {
    convpack::direct::run(name, {words, reals}, allocator);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Gives -1 for memory that no GPU owns.
extern "C" __attribute__((visibility("default"))) int convpack_private_device_of(
    const void* data) noexcept {
  cudaPointerAttributes attributes;
  if (cudaPointerGetAttributes(&attributes, data) != cudaSuccess) return cudaGetLastError(), -1;
  return attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged
             ? attributes.device
             : -1;
}

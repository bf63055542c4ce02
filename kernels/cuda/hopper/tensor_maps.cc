#include "kernels/cuda/hopper/tensor_maps.h"

#include "kernels/cuda/support/check.h"

namespace convpack::cuda {
namespace {

struct Element {
  // The tensor cores would cut the low bits of an fp32 operand off. The engine can round them.
  explicit Element(DataType type, bool is_operand = true)
      : bytes(size_of(type)),
        per_slice(slice_channels(type)),
        code(bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
             : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
             : is_operand ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                          : CU_TENSOR_MAP_DATA_TYPE_FLOAT32) {}

  cuuint64_t bytes;
  cuuint32_t per_slice;
  CUtensorMapDataType code;
};

// The library does not link the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  if (function == nullptr) check(cudaErrorSymbolNotFound);
  return reinterpret_cast<Function*>(function);
}

// Encoding needs a current context, which a thread gets from its first call to the runtime.
template <class Encode>
CUtensorMap encoded(const Encode& encode) {
  CUtensorMap map;
  CUresult result = encode(&map);
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    check(cudaSetDevice(current_device().id));
    result = encode(&map);
  }
  if (result == CUDA_SUCCESS) return map;
  throw std::runtime_error("CUDA error " + std::to_string(result) + " in making a tensor map");
}

template <int Rank>
CUtensorMap boxes(Element element, const void* data, const cuuint64_t (&sizes)[Rank],
                  const cuuint64_t (&strides)[Rank - 1], const cuuint32_t (&box)[Rank]) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t steps[] = {1, 1, 1};
  return encoded([&](CUtensorMap* map) {
    return encode(map, element.code, Rank, const_cast<void*>(data), sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

CUtensorMap rows_of(Element element, const Image& image, int rows) {
  return boxes<2>(element, image.data, {cuuint64_t(image.c), cuuint64_t(image.pixels())},
                  {pixel_pitch(image) * element.bytes}, {element.per_slice, cuuint32_t(rows)});
}

CUtensorMap windows_of(Element element, const Image& x, const Window& window, int pixels) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const cuuint64_t sizes[] = {cuuint64_t(x.c), cuuint64_t(x.w), cuuint64_t(x.h), cuuint64_t(x.n)};
  const cuuint64_t pitch = pixel_pitch(x) * element.bytes;
  const cuuint64_t strides[] = {pitch, pitch * x.w, pitch * x.w * x.h};
  // The corners bound the windows' origins, from the image's first and last pixel.
  const int lower[] = {-window.w.pad_before, -window.h.pad_before};
  const int upper[] = {window.w.pad_after + 1 - window.w.span(),
                       window.h.pad_after + 1 - window.h.span()};
  const cuuint32_t steps[] = {1, cuuint32_t(window.w.stride), cuuint32_t(window.h.stride), 1};
  return encoded([&](CUtensorMap* map) {
    return encode(map, element.code, 4, x.data, sizes, strides, lower, upper, element.per_slice,
                  pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

CUtensorMap filters_of(const Convolution& conv, int filters) {
  const Element element(conv.type);
  const cuuint64_t channels = conv.group_channels();
  return boxes<3>(element, conv.weights,
                  {channels, cuuint64_t(conv.window.taps()), cuuint64_t(conv.epilogue.y.c)},
                  {channels * element.bytes, conv.filter_stride * element.bytes},
                  {element.per_slice, 1, cuuint32_t(filters)});
}

}  // namespace

TensorMaps::TensorMaps(const WarpgroupTile& tile, const Convolution& conv) {
  const Element element(conv.type), result(conv.type, /*is_operand=*/false);
  filters = filters_of(conv, tile.filters);
  y = rows_of(result, conv.epilogue.y, kPatchRows);
  if (conv.epilogue.residual_place != Residual::kNone) {
    residual = rows_of(result, conv.epilogue.residual, kPatchRows);
  }
  const Image& x = conv.join != nullptr ? conv.join->inputs[0] : conv.x;
  const Window& window = conv.window;
  pixels_are_rows =
      window.is_pointwise() && window.h.stride == 1 && window.w.stride == 1 && is_matrix(x);
  if (pixels_are_rows) {
    pixels = rows_of(element, x, tile.pixels);
  } else if (conv.shift == nullptr) {
    pixels = windows_of(element, x, window, tile.pixels);
  }
  if (conv.join != nullptr) {
    joined_pixels = windows_of(element, conv.join->inputs[1], conv.join->last_window, tile.pixels);
  }
}

}  // namespace convpack::cuda

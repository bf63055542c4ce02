#include "kernels/families/gemm_sm90/tensor_maps.h"

#include "kernels/device/check.h"
#include "kernels/families/gemm_sm80/shift_runs.h"
#include "kernels/families/gemm_sm90/matrix_maps.h"

namespace convpack::cuda {
namespace {

struct Element {
  // The tensor cores would cut the low bits of an fp32 operand off. The engine can round them.
  explicit Element(DataType type, bool is_operand = true, int slice_bytes = kSliceBytes)
      : bytes(size_of(type)),
        per_slice(slice_bytes / bytes),
        swizzle(slice_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                : slice_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                    : CU_TENSOR_MAP_SWIZZLE_128B),
        code(bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
             : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
             : is_operand ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                          : CU_TENSOR_MAP_DATA_TYPE_FLOAT32) {}

  cuuint64_t bytes;
  cuuint32_t per_slice;
  CUtensorMapSwizzle swizzle;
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
                  const cuuint64_t (&strides)[Rank - 1], const cuuint32_t (&box)[Rank],
                  const cuuint32_t (&steps)[5] = {1, 1, 1, 1, 1}) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return encoded([&](CUtensorMap* map) {
    return encode(map, element.code, Rank, const_cast<void*>(data), sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, element.swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

CUtensorMap rows_of(Element element, const Image& image, int rows) {
  return boxes<2>(element, image.data, {cuuint64_t(image.c), cuuint64_t(image.pixels())},
                  {pixel_pitch(image) * element.bytes}, {element.per_slice, cuuint32_t(rows)});
}

CUtensorMap rectangles_of(Element element, const Image& image, int rows, int columns) {
  const auto stride = [&](int size, int own) { return (size > 1 ? own : image.c) * element.bytes; };
  return boxes<4>(
      element, image.data,
      {cuuint64_t(image.c), cuuint64_t(image.w), cuuint64_t(image.h), cuuint64_t(image.n)},
      {stride(image.w, image.stride_w), stride(image.h, image.stride_h),
       stride(image.n, image.stride_n)},
      {element.per_slice, cuuint32_t(columns), cuuint32_t(rows), 1});
}

// With `planes`, the map has a fifth axis.
CUtensorMap windows_of(Element element, const Image& x, const Window& window, int pixels,
                       const Planes* planes = nullptr) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  cuuint64_t sizes[5] = {cuuint64_t(x.c)}, strides[4];
  cuuint32_t steps[5] = {1}, rank = 1;
  int lower[4], upper[4];
  const auto add_axis = [&](int size, int stride, const WindowAxis& axis) {
    // The corners bound the windows' origins, from the image's first and last pixel.
    lower[rank - 1] = -axis.pad_before, upper[rank - 1] = axis.pad_after + 1 - axis.span();
    strides[rank - 1] = (size > 1 ? stride : x.c) * element.bytes;
    sizes[rank] = size, steps[rank++] = axis.stride;
  };
  add_axis(x.w, x.stride_w, window.w);
  add_axis(x.h, x.stride_h, window.h);
  if (planes != nullptr) add_axis(planes->count, planes->stride, planes->window);
  add_axis(x.n, x.stride_n, {});
  return encoded([&](CUtensorMap* map) {
    return encode(map, element.code, rank, x.data, sizes, strides, lower, upper, element.per_slice,
                  pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, element.swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

CUtensorMap filters_of(const Convolution& conv, int filters) {
  const Element element(conv.type);
  const cuuint64_t channels =
      round_up(conv.group_channels(), conv.is_wide() ? Requantization::kSplitChannels : 1);
  return boxes<3>(element, conv.weights,
                  {channels, cuuint64_t(conv.taps()), cuuint64_t(conv.epilogue.y.c)},
                  {channels * element.bytes, conv.filter_stride * element.bytes},
                  {element.per_slice, 1, cuuint32_t(filters)});
}

// The fifth axis is the groups, so that a box ends with its group. Its pixels lie strides apart.
CUtensorMap group_rectangles_of(Element element, const Image& image, int groups, int rows,
                                int columns, const Window& window = {}) {
  const cuuint32_t down = window.h.stride, across = window.w.stride;
  const cuuint64_t channels = image.c / groups, pitch = pixel_pitch(image) * element.bytes;
  const cuuint64_t w = image.w, h = image.h;
  return boxes<5>(element, image.data, {channels, w, h, cuuint64_t(image.n), cuuint64_t(groups)},
                  {pitch, w * pitch, h * w * pitch, channels * element.bytes},
                  {element.per_slice, columns * across, rows * down, 1, 1},
                  {1, across, down, 1, 1});
}

// Of every 16 filters of bytes, a box has the even ones and then the odd ones.
CUtensorMap resident_filters_of(Element element, const Convolution& conv) {
  const cuuint32_t ways = element.bytes == 1 ? 2 : 1, each = element.bytes == 1 ? 8 : 1;
  const cuuint64_t channels = conv.group_channels(), pitch = conv.filter_stride * element.bytes;
  return boxes<5>(
      element, conv.weights,
      {channels, each, ways, conv.epilogue.y.c / (each * ways), cuuint64_t(conv.taps())},
      {ways * pitch, pitch, each * ways * pitch, channels * element.bytes},
      {element.per_slice, each, ways, ResidentTile::kFilters / (each * ways), 1});
}

WindowAxis around_shift(int stride) {
  return {2 * ShiftRuns::kReach + 1, stride, 1, ShiftRuns::kReach, ShiftRuns::kReach};
}

// The frames of a clip are the planes of a volume.
CUtensorMap clips_of(const Convolution& conv, const Window& window, int pixels) {
  const Planes frames{around_shift(1), conv.part<ShiftMap>()->frames.value(), conv.x.stride_n};
  Image clips = conv.x;
  clips.n /= frames.count;
  if (clips.n > 1) clips.stride_n *= frames.count;
  return windows_of(Element(conv.type), clips, window, pixels, &frames);
}

}  // namespace

PixelMap::PixelMap(const Convolution& conv, int pixels)
    : window(conv.window), planes(conv.planes_or_one()), has_planes(conv.has<Planes>()) {
  const Element element(conv.type);
  const Image& x = conv.has<Join>() ? conv.part<Join>()->inputs[0] : conv.x;
  if (conv.has<ShiftMap>()) window = {around_shift(window.h.stride), around_shift(window.w.stride)};
  is_rows = window.reads_each_pixel_once() && is_matrix(x) && !has_planes;
  if (is_rows) {
    map = rows_of(element, x, pixels);
  } else if (!conv.has<ShiftMap>()) {
    map = windows_of(element, x, window, pixels, conv.part<Planes>());
  } else if (suits_shift_map(conv)) {
    map = clips_of(conv, window, pixels);
  }
  window_rows = Divisor(window.h.size), window_columns = Divisor(window.w.size);
}

TensorMaps::TensorMaps(const WarpgroupTile& tile, const Convolution& conv)
    : pixels(conv, tile.pixels), y_is_rows(is_matrix(conv.epilogue.y)) {
  const Element element(conv.type), result(conv.type, /*is_operand=*/false);
  filters = filters_of(conv, tile.filters);
  y = y_is_rows ? rows_of(result, conv.epilogue.y, kPatchRows)
                : windows_of(result, conv.epilogue.y, {}, kPatchRows);
  if (conv.epilogue.residual_place != Residual::kNone) {
    residual = rows_of(result, conv.epilogue.residual, kPatchRows);
  }
  const auto table = [&](const void* data, int rows) {
    return Image{const_cast<void*>(data), rows, conv.x.c, 1, 1, conv.x.c, 1};
  };
  if (conv.has<Gate>()) {
    side = rows_of(element, table(conv.part<Gate>()->factors, conv.x.n), kGatedImages);
  } else if (conv.norm_before() != nullptr) {
    side =
        rows_of(Element(DataType::kFloat32, /*is_operand=*/false), table(conv.norm_before(), 2), 2);
  } else if (conv.has<Join>()) {
    side = windows_of(element, conv.part<Join>()->inputs[1], conv.part<Join>()->last_window,
                      tile.pixels);
  }
}

HaloMaps::HaloMaps(const WarpgroupHaloTile& tile, const Convolution& conv) {
  const Element element(conv.type), result(conv.type, /*is_operand=*/false);
  x = rectangles_of(element, conv.x, conv.window.h.inputs_for(tile.rows),
                    conv.window.w.inputs_for(tile.columns));
  filters = filters_of(conv, tile.filters);
  y = rectangles_of(result, conv.epilogue.y, kPatchRows / 8, 8);
  if (conv.epilogue.residual_place != Residual::kNone)
    residual = rectangles_of(result, conv.epilogue.residual, kPatchRows / 8, 8);
}

ResidentMaps::ResidentMaps(const ResidentLayout& layout, const Convolution& conv)
    : x_is_rows(conv.window.reads_each_pixel_once()) {
  constexpr int kColumns = ResidentTile::kColumns;
  const int pixels = layout.tile.pixels;
  const Element element(conv.type, /*is_operand=*/true, layout.filters[0].slice_bytes);
  const Element result(conv.type, /*is_operand=*/false, ResidentTile::kFilters * element.bytes);
  const auto patches_of = [&](const Image& image) {
    return layout.tile.has_halo
               ? group_rectangles_of(result, image, conv.groups, pixels / kColumns, kColumns)
               : rows_of(result, image, pixels);
  };
  const auto pixels_of = [&](const Element& operand, const Convolution& layer) {
    return layer.window.reads_each_pixel_once()
               ? rows_of(operand, layer.x, pixels)
               : windows_of(operand, layer.x, layer.window, pixels);
  };
  x = layout.tile.has_halo ? group_rectangles_of(element, conv.x, conv.groups, layout.box_rows,
                                                 layout.box_columns, conv.window)
                           : pixels_of(element, conv);
  filters[kOwnLayer] = resident_filters_of(element, conv);
  y[kOwnLayer] = patches_of(conv.epilogue.y);
  if (conv.shortcut()) {
    const Convolution shortcut = conv.preceding();
    const Element operand(conv.type, /*is_operand=*/true,
                          layout.filters[kShortcutLayer].slice_bytes);
    filters[kShortcutLayer] = resident_filters_of(operand, shortcut);
    residual = pixels_of(operand, shortcut);
    shortcut_is_rows = shortcut.window.reads_each_pixel_once();
  } else if (conv.epilogue.residual_place != Residual::kNone) {
    residual = patches_of(conv.epilogue.residual);
  }
  if (conv.next()) {
    const Convolution next = conv.following();
    filters[kNextLayer] = resident_filters_of(result, next);
    y[kNextLayer] = patches_of(next.epilogue.y);
  }
}

bool suits_map(const Matrices& matrices, int rows) {
  const auto suits = [](int64_t stride) { return stride >= 0 && stride < int64_t{1} << 38; };
  return (rows == 1 || matrices.row_stride > 0) &&
         std::all_of(matrices.strides, matrices.strides + kStackRank, suits);
}

CUtensorMap map_of_matrices(DataType type, const Matrices& matrices, const Stack& stack, int rows,
                            int columns, int box_rows) {
  const Element element(type);
  const auto bytes = [&](int64_t stride) -> cuuint64_t {
    return (stride > 0 ? stride : round_up(columns, 8)) * element.bytes;
  };
  const auto size = [&](int axis) -> cuuint64_t {
    return matrices.strides[axis] > 0 ? stack.sizes[axis].value() : 1;
  };
  return boxes<5>(element, matrices.data,
                  {cuuint64_t(columns), cuuint64_t(rows), size(0), size(1), size(2)},
                  {bytes(matrices.row_stride), bytes(matrices.strides[0]),
                   bytes(matrices.strides[1]), bytes(matrices.strides[2])},
                  {element.per_slice, cuuint32_t(box_rows), 1, 1, 1});
}

CUtensorMap map_of_rows(const Image& image, DataType type, int rows) {
  return rows_of(Element(type), image, rows);
}

}  // namespace convpack::cuda

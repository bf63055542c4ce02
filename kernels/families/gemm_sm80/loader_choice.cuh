// The loaders that each path stands for.
#pragma once

#include "kernels/families/gemm_sm80/fused_loaders.cuh"
#include "kernels/families/gemm_sm80/shift_loader.cuh"
#include "kernels/families/gemm_sm80/unpacking_loaders.cuh"
#include "kernels/families/gemm_sm80/volume_loader.cuh"

namespace convpack::cuda {

template <ConvPath Path, class T, int Rows, int Threads>
auto* pointer_to_loader() {
  if constexpr (Path == ConvPath::kPointwise)
    return (PointwiseLoader<T, Rows, Threads>*)nullptr;
  else if constexpr (Path == ConvPath::kWindow || Path == ConvPath::kShorts)
    return (WindowLoader<T, Rows, Threads, kVectorBytes>*)nullptr;
  else if constexpr (Path == ConvPath::kWindowPairs)
    return (WindowLoader<T, Rows, Threads, 8>*)nullptr;
  else if constexpr (Path == ConvPath::kWindowWords)
    return (WindowLoader<T, Rows, Threads, 4>*)nullptr;
  else if constexpr (Path == ConvPath::kGather)
    return (GatherLoader<T, Rows, Threads>*)nullptr;
  else if constexpr (Path == ConvPath::kShift)
    return (ShiftLoader<T, Rows, Threads>*)nullptr;
  else if constexpr (Path == ConvPath::kAnyShift)
    return (AnyShiftLoader<T, Rows, Threads>*)nullptr;
  else if constexpr (Path == ConvPath::kVolume)
    return (VolumeLoader<T, Rows, Threads>*)nullptr;
  else if constexpr (Path == ConvPath::kAnyVolume)
    return (AnyVolumeLoader<T, Rows, Threads>*)nullptr;
  else if constexpr (Path == ConvPath::kUnpack)
    return (UnpackingPixelLoader<T, Rows, Threads>*)nullptr;
  else if constexpr (Path == ConvPath::kJoin)
    return (JoinLoader<T, Rows, Threads>*)nullptr;
  else
    return (GatedLoader<T, Rows, Threads>*)nullptr;
}

template <ConvPath Path, class T, int Rows, int Threads>
using PixelLoaderFor = std::remove_pointer_t<decltype(pointer_to_loader<Path, T, Rows, Threads>())>;

template <ConvPath Path, class T, int Rows, int Threads>
using FilterLoaderFor =
    std::conditional_t<Path == ConvPath::kUnpack, UnpackingFilterLoader<Rows, Threads>,
                       FilterLoader<T, Rows, Threads>>;

}  // namespace convpack::cuda

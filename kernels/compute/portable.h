// What lets one definition of an operator's arithmetic compile for the GPU and for the CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#ifdef __CUDACC__
#define CONVPACK_PORTABLE __host__ __device__ __forceinline__
#else
#define CONVPACK_PORTABLE inline
#endif

#ifdef __CUDA_ARCH__
#define CONVPACK_UNROLL _Pragma("unroll")
#else
#define CONVPACK_UNROLL
#endif

namespace convpack {

enum class DataType { kFloat32, kFloat16, kBFloat16 };

constexpr int size_of(DataType type) { return type == DataType::kFloat32 ? 4 : 2; }

// Calls `function` with a value of the C++ type that `type` stands for.
template <class Function>
void with_element_type(DataType type, Function&& function) {
  switch (type) {
    case DataType::kFloat32:
      return function(float{});
    case DataType::kFloat16:
      return function(__half{});
    case DataType::kBFloat16:
      return function(__nv_bfloat16{});
  }
}

// The same, for a type that is known to have 16 bits.
template <class Function>
void with_half_type(DataType type, Function&& function) {
  type == DataType::kFloat16 ? function(__half{}) : function(__nv_bfloat16{});
}

template <class Integer>
CONVPACK_PORTABLE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
CONVPACK_PORTABLE constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

CONVPACK_PORTABLE bool in_range(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

// Unlike fmaxf and fminf, these keep a NaN, so that an overflow upstream stays visible.
CONVPACK_PORTABLE float larger(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

CONVPACK_PORTABLE float smaller(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a < b ? a : b;
#endif
}

}  // namespace convpack

// What lets one definition of an operator's arithmetic compile for the GPU and for the CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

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

enum class DataType { kFloat32, kFloat16, kBFloat16, kInt8, kUInt8 };

constexpr int size_of(DataType type) {
  return type == DataType::kFloat32                            ? 4
         : type == DataType::kInt8 || type == DataType::kUInt8 ? 1
                                                               : 2;
}

template <class T>
constexpr bool kIsByte = sizeof(T) == 1;

template <class T>
using SumOf = std::conditional_t<kIsByte<T>, int, float>;

template <class T>
using WeightOf = std::conditional_t<kIsByte<T>, int8_t, T>;

// These call `function` with a value of the C++ type that `type` stands for: one of 16 bits, any
// float, or any at all.
template <class Function>
void with_half_type(DataType type, Function&& function) {
  type == DataType::kFloat16 ? function(__half{}) : function(__nv_bfloat16{});
}

template <class Function>
void with_float_type(DataType type, Function&& function) {
  type == DataType::kFloat32 ? function(float{}) : with_half_type(type, function);
}

template <class Function>
void with_element_type(DataType type, Function&& function) {
  if (size_of(type) > 1) return with_float_type(type, function);
  type == DataType::kInt8 ? function(int8_t{}) : function(uint8_t{});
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

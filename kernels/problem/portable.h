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
#define CONVPACK_KEEP_LOOP _Pragma("unroll 1")
#else
#define CONVPACK_UNROLL
#define CONVPACK_KEEP_LOOP
#endif

namespace convpack {

// The Python package passes these numbers.
enum class DataType {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt4,
  kUInt4,
};

CONVPACK_PORTABLE constexpr bool is_integer(DataType type) { return type >= DataType::kInt8; }

CONVPACK_PORTABLE constexpr bool is_half(DataType type) {
  return type == DataType::kFloat16 || type == DataType::kBFloat16;
}

CONVPACK_PORTABLE constexpr int bits_of(DataType type) {
  if (type >= DataType::kInt4) return 4;
  if (type >= DataType::kInt16 || is_half(type)) return 16;
  return is_integer(type) ? 8 : type == DataType::kFloat32 ? 32 : 64;
}

// Four bits take a byte once they are unpacked.
CONVPACK_PORTABLE constexpr int size_of(DataType type) { return (bits_of(type) + 7) / 8; }

CONVPACK_PORTABLE constexpr int lowest_of(DataType integer) {
  const bool is_signed =
      integer == DataType::kInt8 || integer == DataType::kInt16 || integer == DataType::kInt4;
  return is_signed ? -(1 << (bits_of(integer) - 1)) : 0;
}

CONVPACK_PORTABLE constexpr int highest_of(DataType integer) {
  return lowest_of(integer) + (1 << bits_of(integer)) - 1;
}

template <class T>
constexpr bool kIsByte = sizeof(T) == 1;

template <class T>
constexpr bool kIsShort = sizeof(T) == 2 && std::is_integral_v<T>;

template <class T>
constexpr bool kIsHalf = sizeof(T) == 2 && !std::is_integral_v<T>;

// Beside this, a float has no fraction left: adding it rounds half to even, into the low bits.
constexpr float kRounder = 3 << 22;

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
using SumOf = std::conditional_t<kIsByte<T>, int,
                                 std::conditional_t<std::is_integral_v<T>, int64_t, RealOf<T>>>;

template <class T>
using WeightOf =
    std::conditional_t<kIsByte<T>, int8_t, std::conditional_t<std::is_integral_v<T>, int16_t, T>>;

// These call `function` with a value of the C++ type that `type` stands for.
template <class Function>
void with_half_type(DataType type, Function&& function) {
  type == DataType::kFloat16 ? function(__half{}) : function(__nv_bfloat16{});
}

// Up to fp32.
template <class Function>
void with_float_type(DataType type, Function&& function) {
  type == DataType::kFloat32 ? function(float{}) : with_half_type(type, function);
}

// Up to fp64.
template <class Function>
void with_real_type(DataType type, Function&& function) {
  type == DataType::kFloat64 ? function(double{}) : with_float_type(type, function);
}

template <class Function>
void with_byte_type(DataType type, Function&& function) {
  type == DataType::kInt8 ? function(int8_t{}) : function(uint8_t{});
}

template <class Function>
void with_short_type(DataType type, Function&& function) {
  type == DataType::kInt16 ? function(int16_t{}) : function(uint16_t{});
}

// A float up to fp32, or a byte.
template <class Function>
void with_element_type(DataType type, Function&& function) {
  is_integer(type) ? with_byte_type(type, function) : with_float_type(type, function);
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
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

CONVPACK_PORTABLE float smaller(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a < b ? a : b;
#endif
}

}  // namespace convpack

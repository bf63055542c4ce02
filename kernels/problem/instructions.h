// Every element-wise instruction: its name, its count of operands, and what it gives for a, b and
// c.
#pragma once

#include <cmath>
#include <optional>
#include <utility>

#include "kernels/problem/activation.h"

// clang-format off
#define CONVPACK_INSTRUCTIONS(X)                                                      \
  X(kCopy,        "copy",         1, a)                                               \
  X(kAdd,         "add",          2, a + b)                                           \
  X(kSub,         "sub",          2, a - b)                                           \
  X(kMul,         "mul",          2, a * b)                                           \
  X(kDiv,         "div",          2, a / b)                                           \
  X(kAffine,      "affine",       3, a * b + c)                                       \
  X(kPow,         "pow",          2, b == 2.f ? a * a : powf(a, b))                   \
  X(kMin,         "min",          2, smaller(a, b))                                   \
  X(kMax,         "max",          2, larger(a, b))                                    \
  X(kNeg,         "neg",          1, -a)                                              \
  X(kAbs,         "abs",          1, fabsf(a))                                        \
  X(kSign,        "sign",         1, a > 0.f ? 1.f : a < 0.f ? -1.f : a)              \
  X(kSqrt,        "sqrt",         1, sqrtf(a))                                        \
  X(kReciprocal,  "reciprocal",   1, 1.f / a)                                         \
  X(kExp,         "exp",          1, expf(a))                                         \
  X(kLog,         "log",          1, logf(a))                                         \
  X(kErf,         "erf",          1, erff(a))                                         \
  X(kTanh,        "tanh",         1, tanhf(a))                                        \
  X(kSin,         "sin",          1, sinf(a))                                         \
  X(kCos,         "cos",          1, cosf(a))                                         \
  X(kFloor,       "floor",        1, floorf(a))                                       \
  X(kCeil,        "ceil",         1, ceilf(a))                                        \
  X(kRound,       "round",        1, rintf(a))                                        \
  X(kTrunc,       "trunc",        1, truncf(a))                                       \
  X(kFloat8,      "float8",       2, b * Activation::e4m3(a / b))                     \
  X(kLess,        "less",         2, a < b)                                           \
  X(kLessEqual,   "less_equal",   2, a <= b)                                          \
  X(kEqual,       "equal",        2, a == b)                                          \
  X(kAnd,         "and",          2, a != 0.f && b != 0.f)                            \
  X(kOr,          "or",           2, a != 0.f || b != 0.f)                            \
  X(kNot,         "not",          1, a == 0.f)                                        \
  X(kWhere,       "where",        3, a != 0.f ? b : c)                                \
  X(kRelu,        "relu",         1, larger(a, 0.f))                                  \
  X(kClip,        "clip",         3, smaller(larger(a, b), c))                        \
  X(kLeakyRelu,   "leaky_relu",   2, a < 0.f ? a * b : a)                             \
  X(kElu,         "elu",          2, a < 0.f ? b * expm1f(a) : a)                     \
  X(kSoftplus,    "softplus",     1, larger(a, 0.f) + log1pf(expf(-fabsf(a))))        \
  X(kSoftsign,    "softsign",     1, a / (1.f + fabsf(a)))                            \
  X(kMish,        "mish",         1, Activation::mish(a))                             \
  X(kHardSigmoid, "hard_sigmoid", 3, smaller(larger(a * b + c, 0.f), 1.f))            \
  X(kHardSwish,   "hard_swish",   3, a * smaller(larger(a * b + c, 0.f), 1.f))        \
  X(kSigmoid,     "sigmoid",      2, Activation::sigmoid(a * b))                      \
  X(kSilu,        "silu",         2, a * Activation::sigmoid(a * b))                  \
  X(kGelu,        "gelu",         2, a * Activation::normal_share(a * b))             \
  X(kGeluTanh,    "gelu_tanh",    3, a * Activation::sigmoid(2.f * a * (b + c * a * a)))
// clang-format on

namespace convpack {

enum class Op : uint8_t {
#define CONVPACK_X(op, name, operands, result) op,
  CONVPACK_INSTRUCTIONS(CONVPACK_X)
#undef CONVPACK_X
};

struct OpInfo {
  const char* name;
  int operands;
};

constexpr OpInfo kOps[] = {
#define CONVPACK_X(op, name, operands, result) {name, operands},
    CONVPACK_INSTRUCTIONS(CONVPACK_X)
#undef CONVPACK_X
};

// If kernels have it compiled in.
inline std::optional<Activation::Kind> activation_of(Op op) {
  constexpr std::pair<Op, Activation::Kind> kCompiled[] = {
      {Op::kRelu, Activation::kRelu},
      {Op::kClip, Activation::kClip},
      {Op::kLeakyRelu, Activation::kLeakyRelu},
      {Op::kHardSigmoid, Activation::kHardSigmoid},
      {Op::kHardSwish, Activation::kHardSwish},
      {Op::kSigmoid, Activation::kSigmoid},
      {Op::kSilu, Activation::kSilu},
      {Op::kGelu, Activation::kGelu},
      {Op::kGeluTanh, Activation::kGeluTanh},
      {Op::kMish, Activation::kMish},
      {Op::kElu, Activation::kElu}};
  for (const auto& [own, kind] : kCompiled) {
    if (own == op) return kind;
  }
  return std::nullopt;
}

// Whether kernels can take float8 with that scale, for which they multiply by its reciprocal.
inline bool is_compiled_scale(float scale) {
  return std::isnormal(scale) && std::isnormal(1 / scale);
}

// One branch serves all `Width` values, whose first operands become the results.
template <int Width>
CONVPACK_PORTABLE void execute(Op op, float (&first)[Width], const float (&second)[Width],
                               const float (&third)[Width]) {
  switch (op) {
#define CONVPACK_X(op, name, operands, result)                                \
  case Op::op:                                                                \
    CONVPACK_UNROLL                                                           \
    for (int i = 0; i < Width; ++i) {                                         \
      [[maybe_unused]] const float a = first[i], b = second[i], c = third[i]; \
      first[i] = result;                                                      \
    }                                                                         \
    break;
    CONVPACK_INSTRUCTIONS(CONVPACK_X)
#undef CONVPACK_X
  }
}

}  // namespace convpack

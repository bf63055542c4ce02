// A region's steps, as docs/regions.md defines them. They say what to compute, and never how.
#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/problem/instructions.h"
#include "kernels/problem/reducing.h"
#include "kernels/problem/resampling.h"
#include "kernels/problem/shift_attributes.h"
#include "kernels/problem/sliding_window.h"
#include "kernels/problem/standardization.h"

namespace convpack::steps {

// A step's number names its result. This one stands for a setting that is left out.
constexpr int kNone = -1;

struct SizeOperand {
  int step = kNone;
  int64_t number = 0;
};

struct Operand {
  enum Kind { kNumber, kTensor, kResult };

  Kind kind = kNumber;
  int index = 0;
  float number = 0;
};

struct Instruction {
  Op op;
  std::vector<Operand> operands;
};

// The flat tensors that hold the constants.
enum Bank { kF32, kF16, kBF16, kI8, kI16, kBanks };

constexpr const char* kBankNames[] = {"weights_f32", "weights_f16", "weights_bf16", "weights_i8",
                                      "weights_i16"};

constexpr DataType kBankTypes[] = {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16,
                                   DataType::kInt8, DataType::kInt16};

struct Bytes {
  const void* data = nullptr;
  int64_t size = 0;
};

using Weights = std::array<Bytes, kBanks>;

struct Input {
  int position;
};

struct Constant {
  // `index` counts elements, in ONNX's order.
  float operator[](int index) const;

  DataType type;
  std::vector<int64_t> shape;
  int elements;
  const void* data;
};

struct Output {
  int position;
};

struct Map {};

// A convolution, plain or transposed, or a matrix product.
struct Product {
  enum Kind { kConv, kTransposed, kMatMul, kMatMulTransposed };

  bool is_conv() const { return kind <= kTransposed; }
  int taps() const { return window.taps(); }

  Kind kind;
  int weights, scale, bias, zeros;
  int channels, filters, groups = 1;
  SlidingWindow window;
};

struct Shift {
  std::shared_ptr<const ShiftAttributes> attributes;  // They would make every step large.
};

struct Pool {
  Reduction reduction;
  int counts_padding;  // With 2, also what a lone window overhangs.
  SlidingWindow window;
};

struct Reduce {
  Reducer reducer;
  std::vector<int> axes;
};

struct BatchNorm {
  float epsilon;
};

struct Norm {
  Measure measure;
  std::vector<int> axes;
  float epsilon;
  int groups;  // Or 0.
};

// Of two activations.
struct Multiplication {
  int y;
};

// x is the queries.
struct Attention {
  int k, v, bias = kNone, mask = kNone;
  float scale = 1, fill = 0;
  bool is_causal = false, turns_nan_to_zero = false;
};

struct Roll {
  std::vector<int> shifts;
};

struct Resize {
  AxisSampler sampler;
  std::vector<float> scales;
  std::vector<SizeOperand> sizes;
};

struct Pad {
  Sampling sampling;
  std::vector<SizeOperand> pads;
  float fill;
};

struct Gather {
  int axis;
  std::vector<int> indices;
};

struct Reshape {
  std::vector<SizeOperand> shape;
  bool allows_zero;
};

struct Transpose {
  std::vector<int> order;
};

struct Slice {
  int axis;
  SizeOperand start, end;
  int64_t step;
};

struct Expand {
  std::vector<SizeOperand> shape;
};

struct Concat {
  int axis;
  std::vector<int> parts;
};

struct Dim {
  int axis;
};

struct Arithmetic {
  enum Kind { kAdd, kSub, kMul, kMin, kMax, kDiv, kFloorDiv, kMod };

  Kind kind;
  SizeOperand a, b;
};

struct Scaled {
  SizeOperand size;
  float factor;
};

struct Step {
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&what);
  }

  template <class... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(what) || ...);
  }

  bool is_size() const { return is<Dim, Arithmetic, Scaled>(); }

  // The tensors whose elements it reads, but for a product's weights. One may appear twice.
  std::vector<int> reads() const;

  std::string_view kind;
  std::variant<Input, Constant, Output, Map, Product, Shift, Pool, Reduce, BatchNorm, Norm,
               Multiplication, Attention, Roll, Resize, Pad, Gather, Reshape, Transpose, Slice,
               Expand, Concat, Dim, Arithmetic, Scaled>
      what;
  Format format;
  int rank = 0, core_rank = 0;  // A program's operands may have more axes than its core's result.
  int x = kNone;
  std::vector<Instruction> program;
};

struct Region {
  // Refuses whatever breaks a rule of the format. The result points into `weights`.
  static Region parse(std::string_view text, const Weights& weights);

  const Constant& constant(int number) const { return std::get<Constant>(steps[number].what); }

  std::vector<Step> steps;
  std::vector<int> inputs, outputs;  // The numbers of those steps.
};

// Makes an error name the step.
template <class Function>
void in_step(int number, const std::string_view& kind, const Function& function) {
  try {
    function();
  } catch (const std::invalid_argument& error) {
    refuse("step ", number, kind.empty() ? "" : " (", kind, kind.empty() ? "" : ")", ": ",
           error.what());
  }
}

}  // namespace convpack::steps

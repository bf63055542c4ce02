// Reads a convolution from the text that `problem_text` gives, for tools and tests.
//
//   fp16 from=64,256,14,14 to=256,14,14 window=3,3 pads=1,1,1,1 residual
//
// That text does not hold a shift's directions. `runs=` may give them, as a shift step's `shifts`
// does.
#pragma once

#include <algorithm>
#include <map>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "kernels/problem/shift.h"

namespace convpack {

class ParsedProblem {
 public:
  // Each must be large enough, if kernels are to run.
  struct Memory {
    void *x, *y, *residual, *constants;
  };

  ParsedProblem(const std::string& text, const Memory& memory) {
    std::istringstream words(text);
    words >> arithmetic_;
    for (std::string word; words >> word;) {
      std::replace_if(word.begin(), word.end(), [](char c) { return c == '=' || c == ','; }, ' ');
      std::istringstream parts(word);
      parts >> word;
      std::vector<int>& numbers = fields_[word];
      for (int number; parts >> number;) numbers.push_back(number);
    }
    read_plain(memory);
    read_fusions(memory);
  }

  ParsedProblem(const ParsedProblem&) = delete;

  bool allows_tf32() const { return arithmetic_ != "fp32"; }

  Convolution conv{};

 private:
  bool has(const std::string& name) const { return fields_.count(name) > 0; }

  int number(const std::string& name, int index, int otherwise = 1) const {
    return has(name) ? fields_.at(name).at(index) : otherwise;
  }

  static Image image(void* data, bool planes, int n, int c, int h, int w) {
    return planes ? Image{data, n, c, h, w, h * w * c, h * w, w, 1}
                  : Image{data, n, c, h, w, h * w * c, 1, w * c, c};
  }

  void vary(const Variation& variation) { conv.variation = &(variation_ = variation); }

  void read_plain(const Memory& memory) {
    const std::string from = has("from") ? "from" : "from_planes",
                      to = has("to") ? "to" : "to_planes";
    if (!has(from) || !has(to)) throw std::invalid_argument("a problem needs `from` and `to`");
    const auto axis = [&](int i) {
      return WindowAxis{number("window", i), number("strides", i), number("dilations", i),
                        number("pads", i, 0), number("pads", 2 + i, 0)};
    };
    const auto output = [&](void* data) {
      return image(data, !has("to"), number(from, 0), number(to, 0), number(to, 1), number(to, 2));
    };
    const std::map<std::string, DataType> types = {
        {"fp16", DataType::kFloat16}, {"bf16", DataType::kBFloat16}, {"tf32", DataType::kFloat32},
        {"fp32", DataType::kFloat32}, {"int8", DataType::kInt8},     {"uint8", DataType::kUInt8}};
    conv.type = types.at(arithmetic_);
    conv.x = image(memory.x, !has("from"), number(from, 0), number(from, 1), number(from, 2),
                   number(from, 3));
    conv.weights = memory.constants;
    conv.window = {axis(0), axis(1)};
    conv.groups = number("groups", 0);
    conv.filter_stride = conv.padded_depth();
    conv.epilogue = {output(memory.y),
                     output(memory.residual),
                     static_cast<const float*>(memory.constants),
                     {Activation::kRelu},
                     has("residual") ? Residual::kBefore : Residual::kNone,
                     has("post_affine"),
                     {static_cast<const int*>(memory.constants), 0, has("zero_point")}};
  }

  void read_fusions(const Memory& memory) {
    const Image& x = conv.x;
    const InnerLayer layer{memory.constants, conv.epilogue.table, {Activation::kRelu}};
    if (has("shift")) read_shift();
    if (has("pixel_norm")) vary(PixelNorm{1e-5f});
    if (has("gate")) vary(Gate{memory.constants});
    if (has("expand") || has("project")) {
      vary(DepthwiseBlock{has("expand") ? layer : InnerLayer{}, layer,
                          has("project") ? memory.constants : nullptr});
    }
    if (has("join") || has("norm")) {
      const std::string name = has("join") ? "join" : "norm";
      const int first = number(name, 1);
      Join join;
      join.inputs = {image(memory.x, false, x.n, first, x.h, x.w)};
      if (first < x.c)
        join.inputs.push_back(image(memory.residual, false, x.n, x.c - first, x.h, x.w));
      join.norm = has("norm") ? layer.table : nullptr;
      vary(join);
    }
    if (has("next") || has("shortcut")) read_chained(memory);
    if (has("pool")) {
      const int size = number("pool", 0), stride = number("pool", 1);
      const WindowAxis axis{size, stride, 1, (size - 1) / 2, (size - 1) / 2};
      vary(StemEnds{
          std::nullopt,
          PoolAfter{{axis, axis}, conv.epilogue.y.h * stride, conv.epilogue.y.w * stride}});
    }
  }

  void read_chained(const Memory& memory) {
    const Image& y = conv.epilogue.y;
    Epilogue other = conv.epilogue;
    other.residual_place = Residual::kNone, other.activation = {};
    Chained chained;
    if (has("shortcut")) {
      const int channels = number("shortcut", 0), stride = number("shortcut", 1);
      chained.shortcut = {image(memory.residual, false, y.n, channels, y.h * stride, y.w * stride),
                          {{1, stride}, {1, stride}},
                          memory.constants,
                          channels,
                          other};
    }
    if (has("next")) {
      other.y = image(memory.residual, false, y.n, number("next", 0), y.h, y.w);
      chained.next = {memory.constants, y.c, other, number("next", 1) != 0};
    }
    vary(chained);
  }

  void read_shift() {
    ShiftMap shift;
    shift.frames = Divisor(number("shift", 0));
    shift.common_run = number("shift", 1);
    const int runs = has("runs") ? fields_.at("runs").size() / 4 : 0;
    for (int run = 0, channel = 0; run < std::min(runs, ShiftMap::kMaxDirections); ++run) {
      const auto step = [&](int axis) {
        return static_cast<int8_t>(number("runs", 4 * run + 1 + axis));
      };
      shift.directions[run] = {step(0), step(1), step(2)};
      const int end = std::min(channel + number("runs", 4 * run), ShiftMap::kMaxChannels);
      while (channel < end) shift.direction_index[channel++] = run;
    }
    vary(shift);
  }

  std::string arithmetic_;
  std::map<std::string, std::vector<int>> fields_;
  Variation variation_;
};

}  // namespace convpack

// Any program, on operands of any type and strides. A copy between layouts is the shortest one.
#pragma once

#include "kernels/problem/instructions.h"
#include "kernels/problem/strided.h"

namespace convpack {

struct Program {
  static constexpr int kMaxInstructions = 32, kMaxTensors = 7;

  struct Operand {
    enum Kind : uint8_t { kNone, kNumber, kTensor, kResult };

    Kind kind = kNone;
    uint8_t index = 0;  // Of a tensor, or of an earlier instruction.
    float number = 0;
  };

  struct Instruction {
    Op op;
    bool is_kept = false;  // Whether any but the next instruction reads the result.
    Operand operands[3];
  };

  int length = 0;
  Instruction instructions[kMaxInstructions];
};

// An item is `width` elements along one axis. That axis has `columns` elements, and y has zeros
// from there up to `padded_columns`.
struct Mapping {
  AxisWalk walk;
  int width, columns, padded_columns;
  int column_strides[kMaxRank + 1] = {};
  Strided y, tensors[Program::kMaxTensors];
  Program program;

  template <int Width, int Rank>
  CONVPACK_PORTABLE void compute(int item) const {
    const auto position = walk.at<Rank>(item);
    const int column = position.along(column_strides), count = columns - column;
    if (column >= padded_columns) return;
    float values[Width] = {};
    if (count > 0) interpret(values, position, count);
    if (count < Width) {
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) values[i] = i < count ? values[i] : 0.f;
    }
    y.store(values, position.along(y.strides), padded_columns - column);
  }

 private:
  // The latest result stays in registers. Only a program that branches touches `kept`.
  template <int Width, class Position>
  CONVPACK_PORTABLE void interpret(float (&values)[Width], const Position& position,
                                   int count) const {
    Run<float, Width> kept[Program::kMaxInstructions];
    for (int at = 0; at < program.length; ++at) {
      const Program::Instruction& instruction = program.instructions[at];
      const auto fetch = [&](float (&target)[Width], const Program::Operand& operand) {
        if (operand.kind == operand.kTensor) {
          const Strided& tensor = tensors[operand.index];
          tensor.load(target, position.along(tensor.strides), count);
        } else if (operand.kind != operand.kResult) {
          CONVPACK_UNROLL
          for (float& value : target) value = operand.number;
        } else if (operand.index + 1 == at) {
          CONVPACK_UNROLL
          for (int i = 0; i < Width; ++i) target[i] = values[i];
        } else {
          CONVPACK_UNROLL
          for (int i = 0; i < Width; ++i) target[i] = kept[operand.index][i];
        }
      };
      float second[Width], third[Width];
      fetch(third, instruction.operands[2]), fetch(second, instruction.operands[1]);
      fetch(values, instruction.operands[0]);
      execute(instruction.op, values, second, third);
      if (instruction.is_kept) kept[at] = Run<float, Width>::rounded(values);
    }
  }
};

}  // namespace convpack

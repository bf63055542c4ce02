// Where each row comes from, when an image is cut into windows, put together again, or rolled.
#pragma once

#include "kernels/problem/divisor.h"

namespace convpack {

// One or more moves, from the last one back. Each splits a row's number into digits, from the
// lowest, turns them, and adds them up with other weights.
struct RowOrder {
  static constexpr int kMostDigits = 12;

  struct Digit {
    Divisor size;
    int turn, weight;
    bool ends_move;
  };

  CONVPACK_PORTABLE int source_of(int row) const {
    int sum = 0;
    CONVPACK_KEEP_LOOP
    for (int i = 0; i < count; ++i) {
      const Digit& digit = digits[i];
      const auto [rest, own] = digit.size.divide(row);
      sum += (own - digit.turn + (own < digit.turn ? digit.size.value() : 0)) * digit.weight;
      row = digit.ends_move ? sum : rest, sum = digit.ends_move ? 0 : sum;
    }
    return row;
  }

  int count = 0;
  Digit digits[kMostDigits];
};

}  // namespace convpack

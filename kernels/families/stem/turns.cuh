#pragma once

namespace convpack::cuda {

// Warpgroups whose operands come from registers cannot work while they multiply. Left alone they
// fall into step, and leave the tensor cores idle together. All must take as many turns.
class Turns {
 public:
  __device__ Turns(int warpgroup, int count) : own_(warpgroup), count_(count) {
    if (own_ == count_ - 1) pass();
  }

  __device__ void take() const {
    if (count_ > 1) asm volatile("bar.sync %0, 256;" ::"r"(kFirstBarrier + own_) : "memory");
  }

  __device__ void pass() const {
    const int next = own_ + 1 < count_ ? own_ + 1 : 0;
    if (count_ > 1) asm volatile("bar.arrive %0, 256;" ::"r"(kFirstBarrier + next) : "memory");
  }

  // Takes the turn that is left over.
  __device__ void end() const {
    if (own_ == 0) take();
  }

 private:
  static constexpr int kFirstBarrier = 8;  // After those of synchronize_warpgroups.

  int own_, count_;
};

}  // namespace convpack::cuda

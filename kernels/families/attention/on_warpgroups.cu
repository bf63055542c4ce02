#include "generated/wgmma.cuh"
#include "kernels/families/attention/attention.cuh"
#include "kernels/families/attention/multiply.cuh"
#include "kernels/families/gemm_sm90/ptx.cuh"

namespace convpack::cuda {
namespace {

// As WarpPanels, with wgmma.
template <class T>
struct WarpgroupPanels {
  using Element = T;

  static __device__ void publish() { fence_for_engines(); }

  __device__ void by_rows(float (&sums)[32], const char* a, const char* b, int steps) const {
    const uint64_t left = operand_at(shared_address(a)), right = operand_at(shared_address(b));
    // A group of products must have no branch in it.
    const auto start = [&](auto count, int offset) {
      begin_products();
#pragma unroll
      for (int step = 0; step < decltype(count)::value; ++step, offset += kStepBytes)
        start_product(T{}, sums, left + offset / 16, right + offset / 16, true);
      commit_products();
    };
    pin_all(sums);
    int offset = 0;
#pragma unroll 1
    for (; steps >= 4; steps -= 4, offset += kPanelBytes)
      start(std::integral_constant<int, 4>{}, offset);
    if (steps & 2) start(std::integral_constant<int, 2>{}, offset);
    if (steps & 1) start(std::integral_constant<int, 1>{}, offset + (steps - 1) * kStepBytes);
    finish(sums);
  }

  template <int Count>
  __device__ void by_columns(float (&sums)[Count], const float (&a)[32], const char* b) const {
    const uint64_t right = operand_at(shared_address(b), kPanelBytes);
    uint32_t left[4][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      as_operand<T>(left[step], a + 8 * step);
#pragma unroll
      for (uint32_t& bits : left[step]) pin(reinterpret_cast<int&>(bits));
    }
    pin_all(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      start_product_from_registers(T{}, sums, left[step], right + step * kPanelWidth);
    commit_products();
    finish(sums);
  }

  bool allows_tf32;

 private:
  template <int Count>
  static __device__ void pin_all(float (&sums)[Count]) {
#pragma unroll
    for (float& sum : sums) pin(sum);
  }

  template <int Count>
  static __device__ void finish(float (&sums)[Count]) {
    wait_for_products<0>();
    pin_all(sums);
  }
};

}  // namespace

void launch_on_warpgroups(const Attention& attention, const Queue& queue) {
  with_half_type(attention.type, [&](auto element) {
    launch_attention<WarpgroupPanels<decltype(element)>, AttentionLayout::kWidestOnWarpgroups>(
        attention, queue);
  });
}

void launch_on_warpgroups(const Multiplication& multiplication, const Queue& queue) {
  with_half_type(multiplication.type, [&](auto element) {
    launch_multiply<WarpgroupPanels<decltype(element)>>(multiplication, queue);
  });
}

}  // namespace convpack::cuda

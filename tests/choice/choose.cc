// For each problem on standard input, prints the chosen kernel, the problem as the library writes
// it, and all candidates from the lowest estimate up, with tabs between them.
//
//   choose CAPABILITY MULTIPROCESSORS SHARED_KIB_PER_BLOCK
#include <iostream>

#include "kernels/plan/choice/tuning.h"
#include "scripts/problem_text.h"

int main(int, char** arguments) {
  using namespace convpack;
  const int capability = std::stoi(arguments[1]), shared = std::stoi(arguments[3]) << 10;
  cuda::Device device = cuda::nominal_devices()[capability >= 90 ? 0 : 1];
  device.id = 0, device.capability = capability, device.has_wgmma = capability == 90;
  device.multiprocessors = std::stoi(arguments[2]);
  device.shared_bytes_per_block = shared, device.shared_bytes_per_multiprocessor = shared + 1024;
  const auto choice = cuda::KernelChoice::from_environment();
  alignas(16) static char memory[16];
  for (std::string line; std::getline(std::cin, line);) {
    const ParsedProblem problem(line, {memory, memory, memory, memory});
    const cuda::Queue queue{device, nullptr, problem.allows_tf32(), choice};
    std::cout << cuda::choose_conv_plan(problem.conv, queue).name() << '\t'
              << cuda::problem_text(problem.conv, queue);
    for (const cuda::ConvPlan& plan : cuda::ranked_candidates(problem.conv, queue)) {
      const double cost = cuda::estimated_cost(plan, problem.conv, device);
      std::cout << '\t' << plan.name() << ' ' << plan.tactic() << ' ' << cost;
    }
    std::cout << '\n';
  }
}

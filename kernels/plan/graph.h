// A region at given sizes, with the questions that the planner asks of it.
#pragma once

#include "kernels/plan/plan.h"

namespace convpack::plan {

using steps::kNone;

class Graph {
 public:
  explicit Graph(const Job& job);

  int size() const { return job.region.steps.size(); }
  const steps::Step& operator[](int step) const { return job.region.steps[step]; }
  const steps::Product& product(int step) const { return *(*this)[step].as<steps::Product>(); }
  const Shape& shape(int step) const { return shapes_[step]; }

  // As it is stored, which inside a region need not be as the step states it.
  const Format& format(int step) const { return formats_[step]; }

  bool is_needed(int step) const {
    return !readers_[step].empty() || (*this)[step].is<steps::Output>();
  }

  // From the last. A step that reads it twice is listed twice.
  const std::vector<int>& readers(int step) const { return readers_[step]; }

  // The step that reads it, if there is only one, and that reads it once.
  int sole_reader(int step) const { return readers_[step].size() == 1 ? readers_[step][0] : kNone; }

  // Whether it gives the elements of its x in their order, as a resize to the same sizes does.
  bool only_reshapes(int step) const;

  // Whether it is the mean of each channel of each of a batch of images.
  bool is_global_average(int step) const;

  bool allows(const char* feature) const {
    return job.queue.choice.without.empty() ||
           (',' + job.queue.choice.without + ',').find(',' + std::string(feature) + ',') ==
               std::string::npos;
  }

  const Job& job;

 private:
  void choose_formats();

  std::vector<Shape> shapes_;
  std::vector<Format> formats_;
  std::vector<std::vector<int>> readers_;
};

}  // namespace convpack::plan

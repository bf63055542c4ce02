#include "kernels/plan/choice/tuning.h"

#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <tuple>

#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/problem/shift.h"

namespace convpack::cuda {
namespace {

constexpr char kHead[] = "convpack tuning 1", kFoot[] = "end";

void warn(const std::string& path, const std::string& problem) {
  std::fprintf(stderr, "convpack: warning: %s %s. Run convpack bench --tune again, or delete it.\n",
               path.c_str(), problem.c_str());
}

void append(std::string& text, const char* name, std::initializer_list<int> numbers) {
  (text += ' ') += name;
  char separator = '=';
  for (int number : numbers) (text += std::exchange(separator, ',')) += std::to_string(number);
}

}  // namespace

std::string problem_text(const Convolution& conv, const Queue& queue) {
  constexpr const char* kArithmetic[] = {"fp16",  "bf16",  "tf32",   "fp32", "int8",
                                         "uint8", "int16", "uint16", "fp64"};
  const Image &x = conv.x, &y = conv.epilogue.y;
  const auto& [h, w] = conv.window;
  std::string text = kArithmetic[static_cast<int>(arithmetic_of(conv, queue))];
  append(text, x.stride_c == 1 ? "from" : "from_planes", {x.n, x.c, x.h, x.w});
  append(text, y.stride_c == 1 ? "to" : "to_planes", {y.c, y.h, y.w});
  if (conv.groups > 1) append(text, "groups", {conv.groups});
  if (conv.window.taps() != 1) append(text, "window", {h.size, w.size});
  if (h.stride * w.stride > 1) append(text, "strides", {h.stride, w.stride});
  if (h.dilation > 1 || w.dilation > 1) append(text, "dilations", {h.dilation, w.dilation});
  if (conv.window.has_padding()) {
    append(text, "pads", {h.pad_before, w.pad_before, h.pad_after, w.pad_after});
  }
  if (conv.epilogue.residual_place != Residual::kNone) {
    text += conv.epilogue.residual.pixels() == y.pixels() && conv.epilogue.residual.stride_c == 1
                ? " residual"
                : " odd_residual";
  }
  if (conv.epilogue.bytes.x_zero_point != 0) text += " zero_point";
  if (conv.epilogue.post_affine) text += " post_affine";
  if (conv.has<ShiftMap>())
    append(text, "shift",
           {conv.part<ShiftMap>()->frames.value(), conv.part<ShiftMap>()->common_run});
  if (conv.has<Join>()) {
    append(text, conv.norm_before() != nullptr ? "norm" : "join",
           {int(conv.part<Join>()->inputs.size()), conv.part<Join>()->inputs[0].c});
  }
  if (conv.has<Planes>()) {
    const Planes& planes = *conv.part<Planes>();
    append(text, planes.upsamples ? "upsampled_planes" : "planes",
           {planes.count, planes.window.size, planes.window.stride});
  }
  if (conv.is_mixed())
    append(text, "mixed",
           {bits_of(conv.type), conv.epilogue.bytes.weight_zeros != nullptr,
            conv.epilogue.bytes.writes_floats});
  if (conv.has<Gate>()) text += " gate";
  if (conv.has<PixelNorm>()) text += " pixel_norm";
  if (conv.has<HiddenLayer>()) append(text, "hidden", {conv.part<HiddenLayer>()->channels});
  if (const auto* shortcut = conv.shortcut())
    append(text, "shortcut", {shortcut->x.c, shortcut->window.w.stride});
  if (const auto* next = conv.next()) append(text, "next", {next->epilogue.y.c, next->reads_alone});
  if (conv.expands()) text += " expand";
  if (conv.projects()) text += " project";
  if (conv.conversion() != nullptr) text += " converted";
  if (conv.pool_after() != nullptr)
    append(text, "pool", {conv.pool_after()->window.h.size, conv.pool_after()->window.h.stride});
  return text;
}

std::string tuning_path() {
  if (const char* path = std::getenv("CONVPACK_TUNING")) return path;
  for (const auto& [variable, rest] : {std::pair{"XDG_CACHE_HOME", ""}, {"HOME", "/.cache"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder == '/')
      return std::string(folder) + rest + "/convpack/tuning.txt";
  }
  return "";
}

std::shared_ptr<const Tuning> Tuning::load(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return nullptr;

  // Every node asks, and the file is read, and complained of, once for each change.
  const std::tuple version{path, status.st_ino, status.st_size, status.st_mtim.tv_sec,
                           status.st_mtim.tv_nsec};
  static std::mutex mutex;
  static std::remove_const_t<decltype(version)> loaded_version;
  static std::shared_ptr<Tuning> loaded;
  const std::lock_guard lock(mutex);
  if (version == loaded_version) return loaded;
  loaded_version = version;
  loaded = std::make_shared<Tuning>();
  loaded->path_ = path;
  std::ifstream file;
  if (S_ISREG(status.st_mode)) file.open(path);
  const std::string problem = file.is_open() ? loaded->read(file) : "cannot be read";
  if (!problem.empty()) {
    warn(path, problem + ", so it is ignored");
    loaded = nullptr;
  }
  return loaded;
}

std::string Tuning::read(std::istream& file) {
  std::string line;
  const auto next_line = [&] {
    if (std::getline(file, line) && !line.empty() && line.back() == '\r') line.pop_back();
    return bool(file);
  };
  next_line();
  if (line.rfind("\xef\xbb\xbf", 0) == 0) line.erase(0, 3);  // Some editors add this mark.
  if (line != kHead) {
    return line.rfind("convpack tuning ", 0) == 0 ? "is from a later release"
                                                  : "is not a tuning file";
  }
  while (next_line() && std::count(line.begin(), line.end(), '\t') == 2) {
    const size_t last = line.rfind('\t');
    kernels_[line.substr(0, last)] = line.substr(last + 1);
  }
  return line == kFoot && file.peek() == EOF ? "" : "is damaged";
}

const ConvPlan* Tuning::pick(const std::vector<ConvPlan>& candidates, const Convolution& conv,
                             const Queue& queue, const std::vector<std::string>& aliases) const {
  const auto stored = [&](const std::string& problem) -> const std::string* {
    const auto found = kernels_.find(queue.device.name + '\t' + problem);
    return found == kernels_.end() ? nullptr : &found->second;
  };
  const auto named = [&](const std::string* kernel) -> const ConvPlan* {
    for (const ConvPlan& plan : candidates) {
      if (kernel != nullptr && plan.name() == *kernel) return &plan;
    }
    return nullptr;
  };
  if (const std::string* kernel = stored(problem_text(conv, queue))) {
    if (const ConvPlan* plan = named(kernel)) return plan;
    if (!warned_.exchange(true)) warn(path_, "has stale entries, which are ignored");
  }
  // An alias may name a kernel for unpadded channels, which no longer applies and is no loss.
  for (const std::string& alias : aliases) {
    if (const ConvPlan* plan = named(stored(alias))) return plan;
  }
  return nullptr;
}

}  // namespace convpack::cuda

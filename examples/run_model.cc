// Runs a rewritten model from C++, on an fp32 input of ones, and prints its first output.
//
//     run_model MODEL LIBCONVPACK cuda|cpu SIZE...
//
// docs/serving.md shows how to build it.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

int main(int count, char** arguments) try {
  const std::string device = count > 4 ? arguments[3] : "";
  if (device != "cuda" && device != "cpu")
    throw std::invalid_argument("usage: run_model MODEL LIBCONVPACK cuda|cpu SIZE...");
  std::vector<int64_t> shape;
  for (int i = 4; i < count; ++i) shape.push_back(std::stoll(arguments[i]));

  Ort::Env environment;
  Ort::SessionOptions options;
  if (device == "cuda") options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions{});
  // This is all that convpack needs. Its CPU kernels only serve tests: leave it out of CPU
  // sessions.
  options.RegisterCustomOpsLibrary(arguments[2]);
  Ort::Session session(environment, arguments[1], options);

  Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value x = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  std::fill_n(x.GetTensorMutableData<float>(), x.GetTensorTypeAndShapeInfo().GetElementCount(), 1);
  const auto input = session.GetInputNameAllocated(0, allocator);
  const auto output = session.GetOutputNameAllocated(0, allocator);
  const char *input_name = input.get(), *output_name = output.get();
  const auto results = session.Run(Ort::RunOptions{}, &input_name, &x, 1, &output_name, 1);

  const auto info = results[0].GetTensorTypeAndShapeInfo();
  if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
    throw std::invalid_argument("the first output is not fp32");
  const float* y = results[0].GetTensorData<float>();
  for (size_t i = 0; i < info.GetElementCount(); ++i) std::cout << y[i] << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}

// Runs a model that compile_pt2.py compiled with AOTInductor, with no Python in the process.
//
//   build/infer out/compiled.pt2 5

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>
#include <exception>
#include <string>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fprintf(stderr, "usage: %s COMPILED.pt2 BATCH_SIZE\n", argv[0]);
    return 2;
  }
  c10::InferenceMode inference;
  torch::inductor::AOTIModelPackageLoader model(argv[1]);

  // mish.yaml takes 8 features, and gives the probabilities of 2 classes.
  const int64_t batch = std::stoll(argv[2]);
  const at::Tensor features = at::arange(batch * 8, at::kFloat).sin().reshape({batch, 8});
  const at::Tensor probabilities = model.run({features}).at(0);

  for (int64_t row = 0; row < batch; ++row) {
    std::printf("%.6f %.6f\n", probabilities[row][0].item<double>(), probabilities[row][1].item<double>());
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

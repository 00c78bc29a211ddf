// Loads a compiled TorchScript file and trains it, with no Python in the process.
//
//   modelkiln compile examples/mish.yaml -f torchscript -o out && build/train out/model.pt

#include <torch/optim/sgd.h>
#include <torch/script.h>

#include <cstdio>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s MODEL.pt\n", argv[0]);
    return 2;
  }
  torch::jit::Module model = torch::jit::load(argv[1]);
  model.train();

  std::vector<torch::Tensor> parameters;
  for (const torch::Tensor& parameter : model.parameters()) {
    parameters.push_back(parameter);
  }
  torch::optim::SGD optimizer(parameters, /*lr=*/0.5);

  // mish.yaml takes 8 features, and gives the probabilities of 2 classes.
  const torch::Tensor features = torch::arange(16 * 8, torch::kFloat32).sin().reshape({16, 8});
  const torch::Tensor labels = features.select(1, 0).gt(0).to(torch::kInt64);

  for (int step = 0; step < 5; ++step) {
    const torch::Tensor loss = torch::nll_loss(model.forward({features}).toTensor().log(), labels);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    std::printf("step %d loss %.6f\n", step, loss.item<double>());
  }
} catch (const c10::Error& error) {
  std::fprintf(stderr, "%s\n", error.what_without_backtrace());
  return 1;
}

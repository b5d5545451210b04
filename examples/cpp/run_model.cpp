// Runs a model that uses dilconv, in a program with no Python in it.
//
//   run_model MODEL INPUT OUTPUT LIBRARY...
//
// MODEL is an AOTInductor package (.pt2). INPUT and OUTPUT each hold one
// tensor, as torch.save writes it. The libraries are those of dilconv.library_paths(), in order.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

namespace {

at::Tensor read_tensor(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTensor();
}

void write_tensor(const at::Tensor& tensor, const std::string& path) {
  const std::vector<char> bytes = torch::jit::pickle_save(tensor);
  if (!std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes))) {
    throw std::runtime_error("cannot write " + path);
  }
}

at::Tensor run(const std::string& model, const at::Tensor& input) {
  const c10::InferenceMode no_gradients;
  return torch::inductor::AOTIModelPackageLoader(model).run({input})[0];
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 5) throw std::runtime_error("usage: run_model MODEL INPUT OUTPUT LIBRARY...");
  // Loading a library registers its ops, which must come before loading a model that names them.
  for (int i = 4; i < count; ++i) {
    if (!dlopen(arguments[i], RTLD_NOW)) throw std::runtime_error(dlerror());
  }
  write_tensor(run(arguments[1], read_tensor(arguments[2])), arguments[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

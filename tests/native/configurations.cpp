#include "harness.h"

namespace dilconv::test {

std::vector<Configuration> configurations(int turn) {
  Settings settings;
  settings.every_variant = true;
#ifdef DILCONV_TEST_CUDA
  settings.tf32 = true;
  settings.multiprocessors = std::array{1, 3, 132}[turn % 3];
  return {{"multiprocessors=" + std::to_string(settings.multiprocessors), settings}};
#else
  std::vector<Configuration> all;
  for (Isa isa : cpu::available_isas()) {
#ifdef DILCONV_TEST_WITHOUT_GENERIC
    if (isa == Isa::generic) continue;
#endif
    for (bool dot_products : {true, false}) {
      if (isa == Isa::generic && !dot_products) continue;
      settings.isa = isa;
      settings.dot_products = dot_products;
      vary_machine(settings, turn++);
      const std::string name =
          std::array{"generic", "avx2", "avx512", "neon"}[static_cast<int>(isa)];
      all.push_back({name + " dot_products=" + std::to_string(dot_products) + " " +
                         describe_machine(settings),
                     settings});
    }
  }
  return all;
#endif
}

}  // namespace dilconv::test

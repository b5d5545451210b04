// Defines every op in torch's dispatcher, with one kernel for all devices, when the library loads.
#include <array>

#include "torch/bound.h"
#include "torch/executor.h"
#include "torch/host.h"

namespace dilconv::ops {
namespace {

constexpr std::size_t kMostOps = 32;

void run(const Op& op, StableIValue* stack) {
  try {
    Values values = op.signature.unbox(stack);
    box_results(
        op.describe ? execute(op, values) : run_bound(std::move(values), op.signature.results),
        stack);
  } catch (...) {
    host().rethrow();
  }
}

// A kernel is a bare function, so each op needs one of its own.
template <std::size_t... kPositions>
constexpr auto kernels(std::index_sequence<kPositions...>) {
  return std::array{+[](StableIValue* stack, std::uint64_t, std::uint64_t) {
    run(all_ops()[kPositions], stack);
  }...};
}

bool register_ops() {
  const auto require = [](AOTITorchError status) { require_success(status, "register an op"); };
  TorchLibraryHandle schemas = nullptr, implementations = nullptr;
  require(aoti_torch_library_init_fragment("dilconv", __FILE__, __LINE__, &schemas));
  require(aoti_torch_library_init_impl("dilconv", "CompositeExplicitAutograd", __FILE__, __LINE__,
                                       &implementations));
  for (std::size_t i = 0; i < all_ops().size(); ++i) {
    const std::string& schema = all_ops()[i].schema;
    require(aoti_torch_library_def(schemas, schema.c_str()));
    require(torch_library_impl(implementations, schema.substr(0, schema.find('(')).c_str(),
                               kernels(std::make_index_sequence<kMostOps>()).at(i),
                               TORCH_ABI_VERSION));
  }
  return true;
}

[[maybe_unused]] const bool kRegistered = register_ops();

}  // namespace
}  // namespace dilconv::ops

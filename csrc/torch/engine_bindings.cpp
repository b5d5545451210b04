// The engine for Python. Tensors cross as addresses, shapes and strides.
#include "cpu/runtime/arena.h"
#include "engine/model.h"
#include "torch/backend.h"
#include "torch/bindings.h"
#include "torch/options.h"

namespace dilconv::bindings {
namespace {

using namespace engine;

using Layouts = std::vector<std::tuple<int, Shape, Shape>>;  // dtype, shape and strides
using Addresses = std::vector<std::uintptr_t>;

std::shared_ptr<Schedule> schedule_for(const Model& model, const Layouts& layouts) {
  std::vector<View> inputs;
  for (const auto& [dtype, shape, strides] : layouts)
    inputs.push_back({static_cast<DType>(dtype), shape, strides, {}});
  const auto options = ops::current_options();
  const Conditions conditions{{.winograd = options->winograd,
                               .threads = ops::torch_threads(),
                               .isa = options->isa,
                               .dot_products = options->dot_products,
                               .caches = options->caches},
                              options->algorithm,
                              options->variant,
                              options->strips};
  const py::gil_scoped_release unlocked;
  return std::const_pointer_cast<Schedule>(model.schedule(inputs, conditions));
}

std::vector<double> run(const Model& model, const Schedule& schedule, const Addresses& inputs,
                        const Addresses& outputs, bool timed) {
  const py::gil_scoped_release unlocked;
  const auto pointers = [](const Addresses& addresses) {
    std::vector<void*> all;
    for (const std::uintptr_t address : addresses) all.push_back(reinterpret_cast<void*>(address));
    return all;
  };
  const std::vector<void*> results = pointers(outputs);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const View& view = schedule.outputs[i];
    const std::size_t bytes = element_count(view.shape) * element_size(view.dtype);
    if (bytes >= 2 * cpu::kHugePageBytes) cpu::prefer_huge_pages(results[i], bytes);
  }
  const std::unique_ptr<void, void (*)(void*)> memory(
      cpu::reserve_workspace(std::max<std::size_t>(schedule.bytes(), 1)),
      [](void*) { cpu::finish_with_workspace(); });
  if (ops::current_options()->poison) std::memset(memory.get(), 0xff, schedule.arena_bytes);
  std::vector<double> seconds;
  model.run(schedule, pointers(inputs), results, memory.get(), ops::on_torch_threads,
            timed ? &seconds : nullptr);
  return seconds;
}

}  // namespace

void bind_engine(py::module_& module) {
  module.attr("FUNCTIONS") = Names(std::begin(kFunctionNames), std::end(kFunctionNames));
  module.attr("STEPS") = Names(std::begin(kStepNames), std::end(kStepNames));
  module.attr("MOST_RANK") = kMostRank;
  module.attr("DTYPES") = kDTypeNames;
  module.attr("SHARED_PACKING_BYTES") = kSharedPackingBytes;
  py::class_<PackedWeights, std::shared_ptr<PackedWeights>>(module, "PackedWeights",
                                                            py::module_local())
      .def(py::init());
  py::class_<Schedule, std::shared_ptr<Schedule>>(module, "Schedule", py::module_local())
      .def_readonly("arena_bytes", &Schedule::arena_bytes)
      .def_property_readonly("outputs",
                             [](const Schedule& schedule) {
                               Layouts layouts;
                               for (const View& view : schedule.outputs)
                                 layouts.emplace_back(static_cast<int>(view.dtype), view.shape,
                                                      view.strides);
                               return layouts;
                             })
      .def_property_readonly("notes", [](const Schedule& schedule) {
        py::list calls;
        for (const Call& call : schedule.calls) {
          py::list notes;
          for (const auto& [step, op, problem, algorithm, variant] : call.notes)
            notes.append(py::make_tuple(step, op, problem, algorithm, variant));
          calls.append(notes);
        }
        return calls;
      });
  py::class_<Model>(module, "Model", py::module_local())
      .def(py::init([](std::string_view bytes, std::size_t shared_packing_bytes) {
        Words words(std::as_bytes(std::span(bytes)));
        return Model(Program(words), shared_packing_bytes);
      }))
      .def("with_constants",
           [](const Model& model,
              const std::vector<std::pair<std::uintptr_t, std::shared_ptr<PackedWeights>>>& given) {
             std::vector<Model::Weight> weights;
             for (const auto& [address, packed] : given)
               weights.push_back({reinterpret_cast<const void*>(address), packed});
             return model.with(weights);
           })
      .def("schedule", &schedule_for)
      .def("schedules", &Model::schedules)
      .def("run", &run);
}

}  // namespace dilconv::bindings

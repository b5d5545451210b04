// Saved files, for Python.
#include "engine/file.h"
#include "torch/bindings.h"

namespace dilconv::bindings {
namespace {

using namespace engine;

Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

// The constants are addresses and sizes in bytes.
py::bytes write_file(Contents contents, const std::vector<py::bytes>& first_blocks,
                     const std::vector<std::pair<std::uintptr_t, std::size_t>>& constants) {
  File file{contents, {}};
  for (const py::bytes& block : first_blocks) file.blocks.push_back(bytes_of(block));
  for (const auto& [address, size] : constants)
    file.blocks.emplace_back(reinterpret_cast<const std::byte*>(address), size);
  py::bytes whole(nullptr, file.size());
  file.write({reinterpret_cast<std::byte*>(PyBytes_AsString(whole.ptr())), file.size()});
  return whole;
}

// What it holds, and each block's start and end. For a model, also the numbers of inputs and
// outputs, each constant's dtype, shape and strides, and each step's layer.
py::tuple read_file(std::string_view whole) {
  const Bytes bytes = bytes_of(whole);
  const File file = File::read(bytes);
  std::vector<std::pair<Index, Index>> blocks;
  for (const Bytes block : file.blocks)
    blocks.emplace_back(block.data() - bytes.data(), block.data() + block.size() - bytes.data());
  std::pair<Index, Index> counts;
  std::vector<std::tuple<int, Shape, Shape>> layouts;
  Names layers;
  if (file.contents == Contents::model) {
    const SavedModel model(file);
    counts = {model.inputs.size(), model.outputs.size()};
    for (const auto& [dtype, shape, order] : model.program.constants)
      layouts.emplace_back(static_cast<int>(dtype), shape, dense(shape, order));
    for (const engine::Step& step : model.program.steps) layers.push_back(step.layer);
  }
  return py::make_tuple(file.contents, blocks, counts, layouts, layers);
}

}  // namespace

void bind_file(py::module_& module) {
  py::enum_<Contents>(module, "Contents", py::module_local())
      .value("model", Contents::model)
      .value("stream", Contents::stream);
  module.attr("FILE_HEADER_BYTES") = kFileHeaderBytes;
  module.def("stated_file_size",
             [](std::string_view header) { return stated_file_size(bytes_of(header)); });
  module.def("write_file", &write_file);
  module.def("read_file", &read_file);
}

}  // namespace dilconv::bindings

// The Python face of streams. dilconv/_rewrite/streaming builds and checks what is given here.
#include "cpu/stream/stream.h"
#include "torch/bindings.h"
#include "torch/options.h"

namespace dilconv::bindings {
namespace {

using namespace cpu::stream;

using Pair = std::array<Index, 2>;

void* to_address(py::handle number) {
  return reinterpret_cast<void*>(number.cast<std::uintptr_t>());
}

template <class T>
T field(py::handle object, const char* name) {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(field<int>(object, name));
  } else if constexpr (std::is_same_v<T, Length> || std::is_same_v<T, Operand>) {
    const auto [first, second] = field<Pair>(object, name);
    return {first, second};
  } else {
    return object.attr(name).cast<T>();
  }
}

Source to_source(py::handle source) {
  return {.signal = field<Index>(source, "signal"),
          .stride = field<Index>(source, "stride"),
          .taps = field<std::vector<Index>>(source, "taps"),
          .padding = field<Padding>(source, "padding"),
          .begin = field<Index>(source, "begin"),
          .padded_begin = field<Index>(source, "padded_begin"),
          .end = field<Length>(source, "end"),
          .padded_end = field<Length>(source, "padded_end"),
          .fill = field<Index>(source, "fill"),
          .reach = field<Index>(source, "reach")};
}

// Python is given the number of rows, then the address and step of the result and of each tap.
auto call_python(py::object function, Index taps) {
  return [function, taps](const Rows* rows_of_tap, Rows result, Index rows) {
    const py::gil_scoped_acquire locked;
    std::vector<std::pair<std::uintptr_t, Index>> places;
    for (Index tap = -1; tap < taps; ++tap) {
      const Rows place = tap < 0 ? result : rows_of_tap[tap];
      places.emplace_back(reinterpret_cast<std::uintptr_t>(place.data), place.step);
    }
    function(rows, places);
  };
}

void add_step(Program& program, py::handle given) {
  cpu::stream::Step step;
  step.kind = field<Kind>(given, "kind");
  step.result = field<Index>(given, "result");
  step.frames = field<Index>(given, "frames");
  step.rows = field<Length>(given, "rows");
  step.shape = field<std::vector<Index>>(given, "shape");
  step.first = field<Operand>(given, "first");
  step.start = field<double>(given, "start");
  step.slope = field<double>(given, "slope");
  Index taps = 0;
  for (py::handle source : given.attr("sources")) {
    taps += step.sources.emplace_back(to_source(source)).taps.size();
  }
  for (py::handle instruction : given.attr("instructions")) {
    step.instructions.push_back(
        {field<Function>(instruction, "function"), field<Operand>(instruction, "operand")});
  }
  for (py::handle part : given.attr("parts")) {
    step.parts.push_back({{}, field<Index>(part, "matrix"), field<Index>(part, "offset")});
    for (auto [tap, offset, depth] : field<std::vector<std::array<Index, 3>>>(part, "segments")) {
      step.parts.back().segments.push_back({tap, offset, depth});
    }
  }
  for (auto [tap, from, to, count, repeat] :
       field<std::vector<std::array<Index, 5>>>(given, "moves")) {
    step.moves.push_back({tap, from, to, count, repeat != 0});
  }
  if (step.kind == Kind::external) step.compute = call_python(given.attr("compute"), taps);
  program.add_step(std::move(step));
}

// `room` counts the elements from `address` to the end of the tensor's storage.
void check_chunk(py::handle address, const py::tuple& sizes, const py::tuple& strides, Index room) {
  Index last = 0;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const auto size = sizes[axis].cast<Index>();
    if (size == 0) return;
    last += (size - 1) * strides[axis].cast<Index>();
  }
  if (!sizes.empty() && (last >= room || !to_address(address))) {
    throw std::runtime_error("the chunk's storage has been freed, or is too small for its shape");
  }
}

// A stream, and room to unpack a call's arguments in without allocating.
struct BoundStream {
  explicit BoundStream(std::shared_ptr<const Program> program)
      : stream(program),
        lengths(program->inputs),
        inputs(program->inputs),
        outputs(program->outputs),
        strides(program->inputs) {}

  py::tuple settled(const py::list& given, bool last) {
    for (std::size_t i = 0; i < lengths.size(); ++i) lengths[i] = given[i].cast<Index>();
    const auto counts = stream.settled(lengths, last);
    py::tuple result(counts.size());
    for (std::size_t i = 0; i < counts.size(); ++i) {
      outputs[i].length = counts[i];
      result[i] = counts[i];
    }
    return result;
  }

  // Takes the chunks that `settled` was last asked about: check_chunk's arguments for each input,
  // then the address of each output.
  void run(const py::list& places, bool last) {
    std::size_t next = 0;
    for (std::size_t i = 0; i < inputs.size(); ++i, next += 4) {
      const py::tuple given = places[next + 2];
      check_chunk(places[next], places[next + 1], given, places[next + 3].cast<Index>());
      strides[i].clear();
      for (py::handle stride : given) strides[i].push_back(stride.cast<Index>());
      inputs[i] = {to_address(places[next]), lengths[i], strides[i]};
    }
    for (Chunk& output : outputs) output.data = to_address(places[next++]);
    const py::gil_scoped_release unlocked;
    stream.run(inputs, outputs, last);
  }

  Stream stream;
  std::vector<Index> lengths;
  std::vector<Chunk> inputs, outputs;
  std::vector<std::vector<Index>> strides;
};

}  // namespace

void bind_stream(py::module_& module) {
  module.def("check_stream_chunk", &check_chunk);
  py::class_<Program, std::shared_ptr<Program>>(module, "StreamProgram", py::module_local())
      .def(py::init([](bool wide) {
        const auto options = ops::current_options();
        return std::make_shared<Program>(options->isa, options->caches,
                                         wide ? DType::float64 : DType::float32);
      }))
      .def("add_rule",
           [](Program& program, py::handle rule) {
             program.rules.push_back({field<Length>(rule, "of"), field<Length>(rule, "other"),
                                      field<Index>(rule, "scale"), field<Index>(rule, "divisor")});
           })
      .def("add_matrix",
           [](Program& program, py::handle rows, Index depth, Index columns) {
             program.add_matrix(to_address(rows), depth, columns);
           })
      .def("add_signal",
           [](Program& program, Index width, Index capacity, py::handle value) {
             program.add_signal(width, capacity, to_address(value));
           })
      .def("add_step", &add_step);

  py::class_<BoundStream>(module, "StreamState", py::module_local())
      .def(py::init<std::shared_ptr<Program>>())
      .def("settled", &BoundStream::settled)
      .def("run", &BoundStream::run)
      .def("reset", [](BoundStream& self) { self.stream.reset(); })
      .def("clone", [](const BoundStream& self) { return self; })
      .def("set", [](BoundStream& self, Index signal,
                     py::handle value) { self.stream.set(signal, to_address(value)); })
      .def("received",
           [](const BoundStream& self) {
             const auto received = self.stream.received();
             return std::vector<Index>(received.begin(), received.end());
           })
      .def("bytes", [](const BoundStream& self) { return self.stream.bytes(); });
}

}  // namespace dilconv::bindings

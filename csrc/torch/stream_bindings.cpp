// The Python face of streams. dilconv/_stream builds and checks what is given here.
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

// Tensors are opaque Python objects here, and are asked what they are as Python code would ask.
// Doing that in Python itself takes a fifth of a small model's chunk.
class BoundStream {
 public:
  // `empty` makes a tensor of the program's `dtype` from its sizes.
  BoundStream(std::shared_ptr<const Program> program, py::object dtype, py::object empty)
      : stream(program),
        dtype_(std::move(dtype)),
        empty_(std::move(empty)),
        lengths_(program->inputs),
        inputs_(program->inputs),
        outputs_(program->outputs),
        strides_(program->inputs) {
    for (const auto& step : program->steps) {
      if (step.kind == Kind::input) input_shapes_.push_back(step.shape);
      if (step.kind == Kind::output) output_shapes_.push_back(step.shape);
    }
  }

  // The results, or None with nothing changed if a chunk cannot be read as it is.
  py::object feed(const py::tuple& chunks) {
    if (chunks.size() != inputs_.size()) return py::none();
    try {
      for (std::size_t i = 0; i < inputs_.size(); ++i) {
        if (!describe(i, chunks[i])) return py::none();
      }
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return py::none();
    }
    return run(false);
  }

  py::object flush() {
    std::ranges::fill(lengths_, 0);
    return run(true);
  }

  Stream stream;

 private:
  static py::str interned(const char* name) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
  }

  static py::object checked(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static py::object ask(py::handle object, const py::str& method) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }

  bool describe(std::size_t port, py::handle chunk) {
    if (!py::getattr(chunk, dtype_name_).is(dtype_) || !py::getattr(chunk, is_cpu_).cast<bool>() ||
        ask(chunk, is_neg_).cast<bool>()) {
      return false;
    }
    const py::tuple sizes = py::getattr(chunk, shape_), strides = ask(chunk, stride_);
    const std::vector<Index>& shape = input_shapes_[port];
    if (sizes.size() != shape.size()) return false;
    Index last = ask(chunk, storage_offset_).cast<Index>();
    strides_[port].resize(shape.size());
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const auto size = sizes[axis].cast<Index>();
      if (shape[axis] < 0) lengths_[port] = size;
      if (shape[axis] >= 0 && size != shape[axis]) return false;
      last += (size - 1) * (strides_[port][axis] = strides[axis].cast<Index>());
    }
    inputs_[port] = {to_address(ask(chunk, data_ptr_)), lengths_[port], strides_[port]};
    const auto bytes = ask(ask(chunk, untyped_storage_), nbytes_).cast<Index>();
    return lengths_[port] == 0 || (inputs_[port].data && last * stream.program().size < bytes);
  }

  py::tuple run(bool last) {
    const auto counts = stream.prepare(lengths_, last);
    py::tuple results(counts.size());
    for (std::size_t port = 0; port < counts.size(); ++port) {
      const std::vector<Index>& shape = output_shapes_[port];
      py::tuple sizes(shape.size());
      for (std::size_t i = 0; i < shape.size(); ++i)
        sizes[i] = shape[i] < 0 ? counts[port] : shape[i];
      const py::object result = checked(PyObject_Call(empty_.ptr(), sizes.ptr(), nullptr));
      outputs_[port] = {to_address(ask(result, data_ptr_)), counts[port], {}};
      if (counts[port] > 0 && !outputs_[port].data) {
        throw std::runtime_error("a stream cannot run where tensors have no data, as in a tracer");
      }
      results[port] = result;
    }
    {
      const py::gil_scoped_release unlocked;
      stream.run(inputs_, outputs_);
    }
    return results;
  }

  py::object dtype_, empty_;
  py::str dtype_name_ = interned("dtype"), is_cpu_ = interned("is_cpu"),
          is_neg_ = interned("is_neg"), shape_ = interned("shape"), stride_ = interned("stride"),
          storage_offset_ = interned("storage_offset"), data_ptr_ = interned("data_ptr"),
          untyped_storage_ = interned("untyped_storage"), nbytes_ = interned("nbytes");
  std::vector<std::vector<Index>> input_shapes_, output_shapes_;
  // Room to unpack a call in without allocating.
  std::vector<Index> lengths_;
  std::vector<Chunk> inputs_, outputs_;
  std::vector<std::vector<Index>> strides_;
};

}  // namespace

void bind_stream(py::module_& module) {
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
      .def(py::init<std::shared_ptr<Program>, py::object, py::object>())
      .def("feed", &BoundStream::feed)
      .def("flush", &BoundStream::flush)
      .def("settled",
           [](BoundStream& self, std::vector<Index> lengths) {
             lengths.resize(self.stream.program().inputs);
             const auto counts = self.stream.prepare(lengths, false);
             return std::vector<Index>(counts.begin(), counts.end());
           })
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

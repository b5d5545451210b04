// The Python face of streams.
#include "engine/stream.h"
#include "engine/stream_program.h"
#include "torch/bindings.h"
#include "torch/options.h"

namespace dilconv::bindings {
namespace {

using namespace engine;
using cpu::Rows;
using cpu::stream::Chunk;
using cpu::stream::External;

void* to_address(py::handle number) {
  return reinterpret_cast<void*>(number.cast<std::uintptr_t>());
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

// Tensors are opaque Python objects here, and are asked what they are as Python code would ask.
// Doing that in Python itself takes a fifth of a small model's chunk.
class BoundStream {
 public:
  // torch's dtype of each input with a time axis, and what makes each output from its sizes.
  BoundStream(std::shared_ptr<const StreamModel> model, std::vector<py::object> dtypes,
              std::vector<py::object> makers)
      : context(std::move(model), 0),
        dtypes_(std::move(dtypes)),
        makers_(std::move(makers)),
        lengths_(context.stream.program().inputs),
        inputs_(lengths_.size()),
        outputs_(context.model->outputs.size()),
        strides_(lengths_.size()) {}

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
    if (context.check_end()) return run(true);
    context.reset();
    return allocate(std::vector<Index>(outputs_.size()));
  }

  StreamContext context;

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
    if (!py::getattr(chunk, dtype_name_).is(dtypes_.at(port)) ||
        !py::getattr(chunk, is_cpu_).cast<bool>() || ask(chunk, is_neg_).cast<bool>()) {
      return false;
    }
    const py::tuple sizes = py::getattr(chunk, shape_), strides = ask(chunk, stride_);
    const cpu::stream::Step& step = context.stream.program().steps[port];
    const std::vector<Index>& shape = step.shape;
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
    return lengths_[port] == 0 || (inputs_[port].data && last * element_size(step.dtype) < bytes);
  }

  py::tuple allocate(std::span<const Index> counts) {
    py::tuple results(counts.size());
    for (std::size_t port = 0; port < counts.size(); ++port) {
      const std::vector<Index>& shape = context.model->outputs[port].shape;
      py::tuple sizes(shape.size());
      for (std::size_t i = 0; i < shape.size(); ++i)
        sizes[i] = shape[i] < 0 ? counts[port] : shape[i];
      const py::object result =
          checked(PyObject_Call(makers_.at(port).ptr(), sizes.ptr(), nullptr));
      outputs_[port] = {to_address(ask(result, data_ptr_)), counts[port], {}};
      if (counts[port] > 0 && !outputs_[port].data) {
        throw std::runtime_error("a stream cannot run where tensors have no data, as in a tracer");
      }
      results[port] = result;
    }
    return results;
  }

  py::tuple run(bool last) {
    py::tuple results = allocate(context.stream.prepare(lengths_, last));
    {
      const py::gil_scoped_release unlocked;
      context.stream.run(inputs_, outputs_);
    }
    return results;
  }

  std::vector<py::object> dtypes_, makers_;
  py::str dtype_name_ = interned("dtype"), is_cpu_ = interned("is_cpu"),
          is_neg_ = interned("is_neg"), shape_ = interned("shape"), stride_ = interned("stride"),
          storage_offset_ = interned("storage_offset"), data_ptr_ = interned("data_ptr"),
          untyped_storage_ = interned("untyped_storage"), nbytes_ = interned("nbytes");
  // Room to unpack a call in without allocating.
  std::vector<Index> lengths_;
  std::vector<Chunk> inputs_, outputs_;
  std::vector<std::vector<Index>> strides_;
};

}  // namespace

void bind_stream(py::module_& module) {
  module.attr("STREAM_LIMITS") =
      py::dict(py::arg("rate") = StreamLimits::kRate, py::arg("values") = StreamLimits::kValues,
               py::arg("delay") = StreamLimits::kDelay, py::arg("bytes") = StreamLimits::kBytes);
  module.def("takes_fourier_size", &cpu::Fourier::takes);

  const auto ports = [](const std::vector<StreamPort>& all) {
    py::list described;
    for (const auto& [name, dtype, shape] : all) {
      described.append(py::make_tuple(kDTypeNames[static_cast<int>(dtype)], shape));
    }
    return described;
  };
  py::class_<StreamModel, std::shared_ptr<StreamModel>>(module, "StreamModel", py::module_local())
      .def(py::init(
          [](std::string_view bytes, const std::vector<std::pair<py::object, Index>>& functions) {
            std::vector<External> externals;
            for (const auto& [function, taps] : functions) {
              externals.push_back(call_python(function, taps));
            }
            const auto options = ops::current_options();
            Words words(std::as_bytes(std::span(bytes)));
            return std::make_shared<StreamModel>(words, options->isa, options->caches, externals);
          }))
      .def_property_readonly("inputs", [=](const StreamModel& self) { return ports(self.inputs); })
      .def_property_readonly("outputs",
                             [=](const StreamModel& self) { return ports(self.outputs); })
      .def_property_readonly("notes", [](const StreamModel& self) { return py::bytes(self.notes); })
      .def_readonly("latency", &StreamModel::latency)
      .def_readonly("receptive_field", &StreamModel::receptive_field)
      .def_readwrite("shortest", &StreamModel::shortest);

  py::class_<BoundStream>(module, "StreamState", py::module_local())
      .def(py::init<std::shared_ptr<StreamModel>, std::vector<py::object>,
                    std::vector<py::object>>())
      .def("feed", &BoundStream::feed)
      .def("flush", &BoundStream::flush)
      .def("settled",
           [](BoundStream& self, std::vector<Index> lengths) {
             lengths.resize(self.context.stream.program().inputs);
             const auto counts = self.context.stream.prepare(lengths, false);
             return std::vector<Index>(counts.begin(), counts.end());
           })
      .def("reset", [](BoundStream& self) { self.context.reset(); })
      .def("clone", [](const BoundStream& self) { return self; })
      .def("set", [](BoundStream& self, Index signal,
                     py::handle value) { self.context.stream.set(signal, to_address(value)); })
      .def("follow",
           [](BoundStream& self, const py::list& addresses) {
             std::vector<const void*> settings;
             for (const py::handle address : addresses) settings.push_back(to_address(address));
             self.context.follow(settings);
           })
      .def("bytes", [](const BoundStream& self) { return self.context.stream.bytes(); });
}

}  // namespace dilconv::bindings

// The Python package as the executor's host. Ops run without the GIL, so each method takes it.
#include "torch/bindings.h"
#include "torch/choice.h"

namespace dilconv::bindings {
namespace {

// Torch's bindings know this base class in every version of pybind11, and so raise the Python
// exception of our choosing even from a raw op call.
class PythonError : public py::builtin_exception {
 public:
  // With the GIL held.
  explicit PythonError(py::object error)
      : builtin_exception(py::str(error).cast<std::string>()),
        error_(error.release().ptr(), [](PyObject* object) {
          const py::gil_scoped_acquire locked;
          Py_DECREF(object);
        }) {}

  void set_error() const override {
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error_.get())), error_.get());
  }

 private:
  std::shared_ptr<PyObject> error_;
};

// Each method calls the function of the same name in dilconv/_runtime/host.py.
class PythonHost : public ops::Host {
 public:
  explicit PythonHost(py::object module) : module_(std::move(module)) {}

  py::object argument_error() const { return module_.attr("ArgumentError"); }

  bool has_ops() const override { return true; }

  void raise_op_failure() const override {
    const py::gil_scoped_acquire locked;
    const py::object error = module_.attr("take_op_failure")();
    if (error.is_none()) return;
    if (py::isinstance(error, module_.attr("OutOfMemoryError"))) {
      throw ops::OutOfMemory(py::str(error));
    }
    throw PythonError(error);
  }

  ops::TorchFlags flags() const override {
    const py::gil_scoped_acquire locked;
    const auto flags = module_.attr("flags")().cast<std::array<bool, 3>>();
    return {flags[0], flags[1], flags[2]};
  }

  bool load_library(ops::Device device) const override {
    const py::gil_scoped_acquire locked;
    return device.is_cuda() && module_.attr("load_library")(device.index).cast<bool>();
  }

  void record(const ops::Choice& choice) const override {
    const py::gil_scoped_acquire locked;
    module_.attr("record")(choice.op, choice.problem, choice.algorithm, choice.variant,
                           choice.refusals, choice.timings, choice.copied, choice.offers);
  }

  void warn(const std::string& message) const override {
    const py::gil_scoped_acquire locked;
    module_.attr("warn")(message);
  }

  [[noreturn]] void rethrow() const override {
    const py::gil_scoped_acquire locked;
    try {
      throw;
    } catch (const AxisError& error) {
      throw PythonError(py::handle(PyExc_IndexError)(error.what()));
    } catch (const ArgumentError& error) {
      throw PythonError(argument_error()(error.what()));
    } catch (const ops::OutOfMemory& error) {
      throw PythonError(module_.attr("OutOfMemoryError")(error.what()));
    } catch (const py::error_already_set& error) {
      throw PythonError(error.value());
    }
  }

 private:
  py::object module_;
};

}  // namespace

void bind_host(py::module_& module) {
  module.def("set_host", [](py::object host) { ops::set_host(new PythonHost(std::move(host))); });
  module.def("set_recording", [](bool on) { ops::host().recording = on; });
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const AxisError& bad) {
      py::set_error(PyExc_IndexError, bad.what());
    } catch (const ArgumentError& bad) {
      py::set_error(static_cast<PythonHost&>(ops::host()).argument_error(), bad.what());
    }
  });
}

}  // namespace dilconv::bindings

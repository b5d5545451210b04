// The parts of the Python module dilconv._native. No tensor crosses it: those go through torch's
// dispatcher, so that the module does not depend on the layout of any torch class.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace dilconv::bindings {

namespace py = pybind11;

void bind_validation(py::module_& module);
void bind_host(py::module_& module);
void bind_engine(py::module_& module);
void bind_file(py::module_& module);
void bind_stream(py::module_& module);

}  // namespace dilconv::bindings

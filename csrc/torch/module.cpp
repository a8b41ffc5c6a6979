// The Python module. Its ops take the same positional arguments as those in torch.ops, but skip
// its schema parsing and boxing, which cost more than a small loss does.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/cpu.h"
#include "torch/tables.h"

namespace fgan {
namespace {

namespace py = pybind11;

// Reads a Python value of the type that the op takes.
template <class T>
struct Argument {
  T value;
  explicit Argument(PyObject* object) : value(py::cast<T>(py::handle(object))) {}
};

const Tensor& unpack(PyObject* object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object), "expected a tensor, got ", Py_TYPE(object)->tp_name);
  return THPVariable_Unpack(object);
}

std::span<PyObject* const> items(PyObject* list) {
  TORCH_CHECK_TYPE(PyList_Check(list) || PyTuple_Check(list), "expected a list");
  return {PySequence_Fast_ITEMS(list), size_t(PySequence_Fast_GET_SIZE(list))};
}

template <>
struct Argument<TensorList> {
  c10::SmallVector<Tensor, 16> value;
  explicit Argument(PyObject* list) {
    for (PyObject* item : items(list)) value.push_back(unpack(item));
  }
};

template <>
struct Argument<at::ArrayRef<double>> {
  c10::SmallVector<double, kNumbers> value;
  explicit Argument(PyObject* list) {
    for (PyObject* item : items(list)) {
      value.push_back(PyFloat_AsDouble(item));
      if (value.back() == -1 && PyErr_Occurred()) throw python_error();
    }
  }
};

template <>
struct Argument<const Tensor&> {
  const Tensor& value;
  explicit Argument(PyObject* object) : value(unpack(object)) {}
};

template <>
struct Argument<const Optional&> {
  Optional value;
  explicit Argument(PyObject* object) : value(object == Py_None ? Optional() : unpack(object)) {}
};

template <>
struct Argument<const Optionals&> {
  Optionals value;
  explicit Argument(PyObject* list) : value(items(list).empty() ? none() : Optionals()) {
    for (PyObject* item : items(list)) value.push_back(Argument<const Optional&>(item).value);
  }
};

PyObject* wrap(Tensor&& tensor) {
  return THPVariable_Wrap(std::move(tensor));
}

PyObject* wrap(Tensors&& tensors) {
  py::list list(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyObject* item = wrap(std::move(tensors[i]));
    if (!item) throw python_error();
    PyList_SET_ITEM(list.ptr(), i, item);
  }
  return list.release().ptr();
}

template <class Result, class... Parameters>
PyObject* invoke(const c10::TypedOperatorHandle<Result(Parameters...)>& op, PyObject* const* given,
                 Py_ssize_t count) {
  TORCH_CHECK_TYPE(count == sizeof...(Parameters), "expected ", sizeof...(Parameters),
                   " arguments");
  const auto call = [&](const Argument<Parameters>&... arguments) {
    const py::gil_scoped_release release;
    return op.call(arguments.value...);
  };
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return wrap(call(Argument<Parameters>(given[I])...));
  }(std::index_sequence_for<Parameters...>());
}

template <auto Op>
PyObject* entry(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  return invoke(Op().handle(), given, count);
  END_HANDLE_TH_ERRORS
}

template <auto Op>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry<Op>)),
          METH_FASTCALL, nullptr};
}

// Each loss's name, its aliases, and whether it takes a parameter.
py::list names() {
  py::list rows;
  for (const Entry& entry : catalogue()) {
    rows.append(py::make_tuple(entry.name, entry.aliases, entry.is_family));
  }
  return rows;
}

py::dict describe(std::string_view name, double parameter) {
  using namespace py::literals;
  const Loss loss = find_loss(name, parameter);
  return py::dict("has_log_ratio"_a = loss.has_log_ratio(),
                  "default_mode"_a = loss.non_saturating ? "non_saturating" : "minimax",
                  "threshold"_a = loss.threshold,
                  "float32_threshold"_a = rounded_down<float>(loss.threshold));
}

FittedTables fit_in_python(const std::string& formula) {
  const py::gil_scoped_acquire lock;
  const py::object fitted = py::module_::import("fgan_ops._tabulate").attr("tabulate")(formula);
  const auto flat = [&](const char* field) {
    return fitted.attr(field).attr("ravel")().attr("tolist")();
  };
  return {flat("rows").cast<std::vector<double>>(), flat("ends").cast<std::array<double, 8>>()};
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  static PyMethodDef methods[] = {method<total_op>("total_of"),
                                  method<terms_op>("terms_of"),
                                  method<stats_op>("stats_of"),
                                  method<pairwise_op>("pairwise_loss"),
                                  {}};
  if (PyModule_AddFunctions(module.ptr(), methods) < 0) throw py::error_already_set();
  module.def("names", names);
  module.def("describe", describe);
  module.def("instruction_set", Cpu::instruction_set);
  fit_formula = fit_in_python;
}

}  // namespace fgan

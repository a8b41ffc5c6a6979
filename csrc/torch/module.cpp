// The Python module. `total`, `terms` and `stats` take the same positional arguments as the ops in
// torch.ops, but skip its schema parsing and boxing, which cost more than a small loss does.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "torch/backend.h"
#include "torch/cpu.h"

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
  TORCH_CHECK_TYPE(PyList_Check(list) || PyTuple_Check(list), "expected a list of tensors");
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
struct Argument<const Weights&> {
  Weights value;
  explicit Argument(PyObject* list) : value(items(list).empty() ? no_weights() : Weights()) {
    for (PyObject* item : items(list)) {
      value.push_back(item == Py_None ? std::nullopt : std::optional(unpack(item)));
    }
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
  return invoke(Op(), given, count);
  END_HANDLE_TH_ERRORS
}

template <auto Op>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry<Op>)),
          METH_FASTCALL, nullptr};
}

py::dict describe(std::string_view spelling) {
  using namespace py::literals;
  const Loss loss = find_loss(spelling);
  return py::dict(
      "name"_a = loss.name, "parameter"_a = loss.is_family ? py::cast(loss.parameter) : py::none(),
      "has_log_ratio"_a = loss.has_log_ratio(),
      "default_mode"_a = loss.non_saturating ? "non_saturating" : "minimax",
      "threshold"_a = loss.threshold, "float32_threshold"_a = rounded_down<float>(loss.threshold));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  static PyMethodDef methods[] = {
      method<total_op>("total"), method<terms_op>("terms"), method<stats_op>("stats"), {}};
  if (PyModule_AddFunctions(module.ptr(), methods) < 0) throw py::error_already_set();
  module.def("describe", describe);
  module.def("plain_names", plain_names);
  module.def("instruction_set", Cpu::instruction_set);
}

}  // namespace fgan

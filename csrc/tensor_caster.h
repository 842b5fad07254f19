// Reads a torch.Tensor, or None, through its Python attributes. The extension therefore links no torch library, and one
// build serves every torch version.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "kernels/tensor.h"

template <>
struct pybind11::detail::type_caster<fgvc::DType> {
  PYBIND11_TYPE_CASTER(fgvc::DType, const_name("torch.dtype"));

  bool load(handle source, bool) {
    value = to_dtype(source);
    return true;
  }

  // torch's dtype objects, in the order of fgvc::DType. The module fills them in when it loads.
  static inline handle dtypes[8];

  static void find_dtypes() {
    const module_ torch = module_::import("torch");
    int index = 0;
    for (const char* name : {"float32", "bfloat16", "float16", "uint8", "int8", "int16", "int32", "int64"}) {
      dtypes[index++] = object(torch.attr(name)).release();
    }
  }

  static fgvc::DType to_dtype(handle dtype) {
    for (int index = 0; index < int(std::size(dtypes)); ++index) {
      if (dtype.is(dtypes[index])) return fgvc::DType(index);
    }
    throw type_error("no kernel takes " + std::string(str(dtype)));
  }
};

template <>
struct pybind11::detail::type_caster<fgvc::Tensor> {
  PYBIND11_TYPE_CASTER(fgvc::Tensor, const_name("torch.Tensor | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    // Never freed: the interpreter may be gone before static destructors run.
    static const auto intern = [](const char* name) { return handle(PyUnicode_InternFromString(name)); };
    static const handle data_ptr = intern("data_ptr"), dtype = intern("dtype"), shape = intern("shape"),
                        stride = intern("stride");

    const auto sizes = reinterpret_borrow<tuple>(source.attr(shape)), strides = tuple(source.attr(stride)());
    if (sizes.size() > fgvc::Tensor::kMaxRank) throw value_error("too many axes: " + std::string(str(sizes)));
    value.rank = int(sizes.size());
    for (int axis = 0; axis < value.rank; ++axis) {
      value.sizes[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), axis));
      value.strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis));
    }
    value.dtype = type_caster<fgvc::DType>::to_dtype(source.attr(dtype));
    value.data = value.numel() == 0 ? nullptr : PyLong_AsVoidPtr(source.attr(data_ptr)().ptr());
    return true;
  }
};

#pragma once

#include <torch/csrc/utils/pybind.h>

namespace gradplan {

void bindSharding(pybind11::module_& module);

} // namespace gradplan

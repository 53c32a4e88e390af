#pragma once

#include <torch/csrc/utils/pybind.h>

namespace gradplan {

void bindBudget(pybind11::module_& module);
void bindSharding(pybind11::module_& module);

} // namespace gradplan

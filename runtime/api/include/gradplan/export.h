#pragma once

/// Marks what the shared library exports. All else is hidden, LLVM above all.
#define GRADPLAN_API __attribute__((visibility("default")))

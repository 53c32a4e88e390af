#pragma once

// All that a C++ trainer needs.

#include "gradplan/checkpoint.h"
#include "gradplan/script.h"
#include "gradplan/world.h"
#include "gradplan/wrapper.h"

// The plugin's own kernels come as machine code, so the few that accel's programs use are written again in C++.
#pragma once

#include "driver/kernels.h"

// The kernel of this mangled name. If the mock has no equivalent, launching it is a fault.
Kernel builtin_kernel(const std::string& name);

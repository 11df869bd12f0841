// The PTX interpreter.
#pragma once

#include "driver/kernels.h"

// Runs every thread of the launch to its end. Throws a Fault, and reports any race.
void interpret(const Launch& launch);

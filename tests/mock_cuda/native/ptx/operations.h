// Finds what an opcode does. Each family of opcodes has a file, which ends in its table.
#pragma once

#include <span>

#include "ptx/code.h"

using Operations = std::span<const Operation>;

extern const Operations ACCESS_OPERATIONS;
extern const Operations COLLECTIVE_OPERATIONS;
extern const Operations COMPARISON_OPERATIONS;
extern const Operations CONVERSION_OPERATIONS;
extern const Operations INTEGER_OPERATIONS;
extern const Operations MATRIX_OPERATIONS;
extern const Operations REAL_OPERATIONS;
extern const Operations REDUCTION_OPERATIONS;

// Executing it is a fault that says that the mock lacks the instruction.
Operation unknown_operation();

Operation find_operation(std::string_view opcode, Type type);

// Whether an instruction with this text is a hint or a fence, and can be left out.
bool has_no_effect(std::string_view text);

// Sets the instruction's operation, types and modifiers from its text, such as "cvt.rn.f16.f32".
void decode_opcode(Instruction& instruction);

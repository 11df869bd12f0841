// Resolves the names in a kernel: registers to rows, variables to addresses and labels to instructions.
//
// Nothing recurses, so each function has one frame. Its parameters and results lie in the thread's local memory, where
// a call copies them in and out, and its return address is in a register of its own.
#include "ptx/compiler.h"

#include <deque>
#include <unordered_map>

#include "ptx/operations.h"

namespace {

struct Symbol {
  Value value;
  i64 local_bytes = 0;  // not 0 for a variable in local memory
};

// Registers that are declared as `%r<100>`.
struct RegisterRange {
  Value first;
  u64 size;
};

struct Scope {
  Scope* parent = nullptr;
  std::unordered_map<std::string_view, Symbol> symbols;
  std::unordered_map<std::string_view, RegisterRange> ranges;
  std::unordered_map<std::string_view, int> labels;
};

struct Frame {
  const Routine* function;
  Scope* scope;
  Value return_address;
};

struct Jump {
  size_t instruction;
  const Scope* scope;
  std::string_view label;
};

int rows_of(Value::Kind kind) { return kind == Value::WIDE ? 2 : 1; }

// Takes room at the end of a memory, and returns its address.
int place(int& end, const Variable& variable) {
  int address = round_up(end, variable.alignment);
  end = address + variable.bytes;
  return address;
}

Operand operand_of(Value value) { return {.values = {value}}; }

// A literal, as the bits of the type that the instruction works on.
u64 parse_literal(std::string_view token, bool negative, Type type) {
  if (token.find('.') == token.npos) return negative ? -parse_number(token) : parse_number(token);
  double magnitude = std::stod(std::string(token));
  double value = negative ? -magnitude : magnitude;
  return type.width == 64 ? std::bit_cast<u64>(value) : std::bit_cast<u32>(static_cast<float>(value));
}

std::optional<Symbol> find_in(const Scope& scope, std::string_view name) {
  if (auto found = scope.symbols.find(name); found != scope.symbols.end()) return found->second;
  size_t digits_start = name.find_last_not_of("0123456789") + 1;
  auto range = scope.ranges.find(name.substr(0, digits_start));
  if (range == scope.ranges.end()) return std::nullopt;
  auto [first, size] = range->second;
  u64 index = parse_number(name.substr(digits_start));
  if (index >= size) return std::nullopt;
  return Symbol{{first.kind, first.number + index * rows_of(first.kind)}};
}

class Compiler {
 public:
  explicit Compiler(const Declarations& declarations) : declarations_(declarations) {}

  Kernel compile(const Routine& entry) {
    Kernel kernel{
        .name = std::string(entry.name),
        .required_threads = entry.required_threads,
        .max_threads = entry.max_threads,
    };
    for (u64 row = 0; row < std::size(SPECIAL_REGISTERS); row++) {
      root_.symbols[SPECIAL_REGISTERS[row]] = {{Value::NARROW, row}};
    }
    root_.symbols["_"] = {new_registers(Value::WIDE, 1)};
    for (const Variable& parameter : entry.parameters) {
      int offset = kernel.add_parameter(parameter.bytes, std::min(parameter.alignment, 8));
      root_.symbols[parameter.name] = {Value::constant(offset)};
    }

    compile_body(*entry.body, &root_, nullptr);
    for (size_t index = 0; index < frames_.size(); index++) {  // a body may add frames
      const Frame& frame = frames_[index];
      root_.labels[frame.function->name] = code_.instructions.size();
      compile_body(*frame.function->body, frame.scope, &frame);
    }
    resolve_jumps();
    place_dynamic_shared();

    kernel.static_shared_bytes = shared_end_ - SHARED_START;
    code_.source_files = declarations_.source_files;
    kernel.code = std::make_shared<Code>(std::move(code_));
    return kernel;
  }

 private:
  Scope* new_scope(Scope* parent) { return &scopes_.emplace_back(Scope{.parent = parent}); }

  Value new_registers(Value::Kind kind, u64 count) {
    Value first{kind, static_cast<u64>(code_.register_rows)};
    code_.register_rows += count * rows_of(kind);
    return first;
  }

  void declare_local(Scope* scope, const Variable& variable) {
    scope->symbols[variable.name] = {Value::constant(place(code_.local_bytes, variable)), variable.bytes};
  }

  Symbol declare_shared(Scope* scope, const Variable& variable) {
    Value address = variable.bytes ? Value::constant(place(shared_end_, variable)) : Value{Value::DYNAMIC_SHARED};
    return scope->symbols[variable.name] = {address};
  }

  // Reads `.reg .b32 a, b, %r<100>;`.
  void declare_registers(Scope* scope, Cursor& cursor) {
    Value::Kind kind = Value::NARROW;
    while (cursor.peek().starts_with('.')) {
      if (cursor.take().ends_with("64")) kind = Value::WIDE;
    }
    do {
      std::string_view name = cursor.take();
      if (cursor.accept("<")) {
        u64 size = parse_number(cursor.take());
        scope->ranges[name] = {new_registers(kind, size), size};
        cursor.skip_past(">");
      } else {
        scope->symbols[name] = {new_registers(kind, 1)};
      }
    } while (cursor.accept(","));
  }

  std::optional<Symbol> find(const Scope* scope, std::string_view name) {
    for (; scope; scope = scope->parent) {
      if (auto symbol = find_in(*scope, name)) return symbol;
    }
    if (declarations_.addresses.contains(name)) return Symbol{Value::constant(declarations_.addresses.at(name))};
    // A shared variable of the module takes room only in the kernels that use it.
    if (declarations_.shared_variables.contains(name)) {
      return declare_shared(&root_, declarations_.shared_variables.at(name));
    }
    return std::nullopt;
  }

  Symbol take_symbol(const Scope* scope, Cursor& cursor) {
    std::string_view name = cursor.take();
    if (auto symbol = find(scope, name)) return *symbol;
    throw Fault{format("PTX line %d: %s is not declared", cursor.location().ptx_line, std::string(name).c_str())};
  }

  // `frame` is null for the kernel itself.
  void compile_body(Cursor cursor, Scope* outer, const Frame* frame) {
    Scope* scope = outer;
    do {
      std::string_view token = cursor.peek();
      if (cursor.accept("{")) {
        scope = new_scope(scope);
      } else if (cursor.accept("}")) {
        scope = scope->parent;
      } else if (cursor.peek(1) == ":") {
        scope->labels[token] = code_.instructions.size();
        cursor.skip_past(":");
      } else {
        compile_statement(cursor, scope, frame);
        cursor.skip_past(";");
      }
    } while (scope != outer);
    emit_return({}, frame);
  }

  void compile_statement(Cursor& cursor, Scope* scope, const Frame* frame) {
    std::string_view token = cursor.peek();
    if (token.starts_with(".reg")) {
      declare_registers(scope, cursor);
    } else if (token == ".local" || token == ".param") {
      declare_local(scope, parse_variable(cursor));
    } else if (token == ".shared") {
      declare_shared(scope, parse_variable(cursor));
    } else if (!token.starts_with('.') && token != ";") {
      compile_instruction(cursor, scope, frame);
    }
  }

  void compile_instruction(Cursor& cursor, const Scope* scope, const Frame* frame) {
    Instruction instruction{.location = cursor.location()};
    if (cursor.accept("@")) {
      instruction.guard.negated = cursor.accept("!");
      instruction.guard.values = {take_symbol(scope, cursor).value};
    }
    instruction.text = cursor.take();
    if (has_no_effect(instruction.text)) return;
    decode_opcode(instruction);
    switch (instruction.operation.flow) {
      case Operation::BRANCH:
        return emit_jump(instruction, scope, cursor.take());
      case Operation::CALL:
        return compile_call(instruction, cursor, scope);
      case Operation::RETURN:
        return emit_return(instruction, frame);
      default:
        while (cursor.peek() != ";") instruction.operands.push_back(parse_operand(cursor, scope, instruction));
        code_.instructions.push_back(std::move(instruction));
    }
  }

  // Reads one operand, and the comma after it.
  Operand parse_operand(Cursor& cursor, const Scope* scope, Instruction& instruction) {
    Operand operand;
    int depth = 0;
    bool is_offset = false;
    while (cursor.peek() != ";") {
      bool negative = cursor.accept("-");
      std::string_view token = cursor.take();
      if (token == "," && depth == 0) break;
      if (token == "," || token == "|") continue;
      if (token == "{" || token == "[" || token == "(") {
        depth++;
      } else if (token == "}" || token == "]" || token == ")") {
        depth--;
      } else if (token == "!") {
        operand.negated = true;
      } else if (token == "+") {
        is_offset = true;
      } else if (is_number(token) && is_offset) {
        operand.offset = parse_literal(token, negative, instruction.type);
      } else if (is_number(token)) {
        operand.values.push_back(Value::constant(parse_literal(token, negative, instruction.type)));
      } else {
        operand.values.push_back(resolve(token, scope, instruction));
      }
    }
    return operand;
  }

  // The value of a name in an operand. What the name is may change the instruction.
  Value resolve(std::string_view name, const Scope* scope, Instruction& instruction) {
    std::optional<Symbol> symbol = find(scope, name);
    if (!symbol) {
      instruction.operation = unknown_operation();
      instruction.text += " " + std::string(name);
      return Value::constant(0);
    }
    if (symbol->local_bytes && instruction.has("param")) instruction.modifiers ^= Modifiers("param local").bits;
    return symbol->value;
  }

  // Reads `(a, b)` if it is there, and the comma after it.
  std::vector<Symbol> parse_call_list(Cursor& cursor, const Scope* scope) {
    std::vector<Symbol> symbols;
    if (!cursor.accept("(")) return symbols;
    while (!cursor.accept(")")) {
      symbols.push_back(take_symbol(scope, cursor));
      cursor.accept(",");
    }
    cursor.accept(",");
    return symbols;
  }

  const Frame& frame_of(const Routine& function) {
    auto found = std::ranges::find(frames_, &function, &Frame::function);
    if (found != frames_.end()) return *found;
    Scope* scope = new_scope(&root_);
    for (const Variable& result : function.results) declare_local(scope, result);
    for (const Variable& parameter : function.parameters) declare_local(scope, parameter);
    return frames_.emplace_back(Frame{&function, scope, new_registers(Value::NARROW, 1)});
  }

  void compile_call(Instruction call, Cursor& cursor, const Scope* scope) {
    std::vector<Symbol> results = parse_call_list(cursor, scope);
    std::string_view name = cursor.take();
    cursor.accept(",");
    std::vector<Symbol> arguments = parse_call_list(cursor, scope);
    call.text += " " + std::string(name);

    if (!declarations_.functions.contains(name)) {  // the mock may have it as an operation
      call.operation = find_operation(name, {});
      for (const Symbol& argument : arguments) call.operands.push_back(operand_of(argument.value));
      code_.instructions.push_back(call);
      return;
    }
    const Routine& function = declarations_.functions.at(name);
    const Frame& frame = frame_of(function);
    for (size_t index = 0; index < arguments.size(); index++) {
      emit_copy(call, frame.scope->symbols.at(function.parameters.at(index).name), arguments[index]);
    }
    call.operands = {operand_of(frame.return_address)};
    emit_jump(call, &root_, name);
    for (size_t index = 0; index < results.size(); index++) {
      emit_copy(call, results[index], frame.scope->symbols.at(function.results.at(index).name));
    }
  }

  // The copy has the call's guard and location.
  void emit_copy(Instruction call, Symbol to, Symbol from) {
    Value bytes = Value::constant(std::min(to.local_bytes, from.local_bytes));
    call.operation = find_operation("copy_local", {});
    call.operands = {operand_of(to.value), operand_of(from.value), operand_of(bytes)};
    code_.instructions.push_back(call);
  }

  void emit_jump(const Instruction& jump, const Scope* scope, std::string_view label) {
    jumps_.push_back({code_.instructions.size(), scope, label});
    code_.instructions.push_back(jump);
  }

  void emit_return(Instruction instruction, const Frame* frame) {
    instruction.operation = find_operation(frame ? "ret" : "exit", {});
    if (frame) instruction.operands = {operand_of(frame->return_address)};
    code_.instructions.push_back(instruction);
  }

  void resolve_jumps() {
    for (auto [instruction, scope, label] : jumps_) {
      while (scope && !scope->labels.contains(label)) scope = scope->parent;
      if (!scope) throw Fault{"no label " + std::string(label)};
      code_.instructions[instruction].target = scope->labels.at(label);
    }
  }

  // Dynamic shared memory follows the static, whose size is known only now.
  void place_dynamic_shared() {
    code_.dynamic_shared_start = round_up(shared_end_, 1024);
    for (Instruction& instruction : code_.instructions) {
      for (Operand& operand : instruction.operands) {
        for (Value& value : operand.values) {
          if (value.kind == Value::DYNAMIC_SHARED) value = Value::constant(code_.dynamic_shared_start);
        }
      }
    }
  }

  const Declarations& declarations_;
  Code code_;
  Scope root_;
  std::deque<Scope> scopes_;
  std::deque<Frame> frames_;
  std::vector<Jump> jumps_;
  int shared_end_ = SHARED_START;
};

}  // namespace

Kernel compile_kernel(const Routine& entry, const Declarations& declarations) {
  return Compiler(declarations).compile(entry);
}

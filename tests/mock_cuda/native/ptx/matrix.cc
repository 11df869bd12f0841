// The tensor cores' instructions, for 16-bit and TF32 inputs and float32 sums.
//
// A register holds an 8 by 8 matrix of 16-bit numbers, or an 8 by 4 one of TF32. Each four lanes in turn, a quad, hold
// one row. A warp of a `wgmma` computes its own 16 rows, at the moment that it issues the instruction.
#include "ptx/rounding.h"

namespace {

constexpr int ROWS = 16;
constexpr int MAX_DEPTH = 16;
constexpr int MAX_COLUMNS = 256;
constexpr int QUAD = 4;
constexpr int CHUNK_BYTES = 16;  // a row of an 8 by 8 matrix
constexpr Type FLOAT32{Type::FLOAT, 32};

// An operand, with the axis that is summed over first. So A is held transposed.
template <int SIZE>
using Tile = float[MAX_DEPTH][SIZE];

void require_whole_warp(const Step& step) {
  if (step.mask != ALL_LANES) throw Fault{"only some lanes of the warp reach it"};
}

int numbers_a_register(const Step& step) { return 32 / step.instruction.source.width; }

// Reads an operand from registers. They go along its other axis first, 8 at a time, and then along the depth.
template <int SIZE>
void read_registers(const Step& step, int operand, int size, Tile<SIZE>& tile) {
  int parts = numbers_a_register(step);
  int registers_across = size / 8;
  for (int element = 0; element < step.element_count(operand); element++) {
    int first_index = element % registers_across * 8;
    int first_k = element / registers_across * QUAD * parts;
    for (int part = 0; part < parts; part++) {
      Lanes<float> values = read_reals<float>(step.warp, step.value(operand, element), step.instruction.source, part);
      for (int lane = 0; lane < WARP_SIZE; lane++) {
        tile[first_k + lane % QUAD * parts + part][first_index + lane / QUAD] = values[lane];
      }
    }
  }
}

// The layout in shared memory of an operand of `wgmma`: lines that are cut into spans, with the spans of 8 lines
// together.
class Descriptor {
 public:
  Descriptor(u64 bits, bool transposed) {
    auto field = [bits](int first_bit) -> u32 { return (bits >> first_bit & 0x3fff) * CHUNK_BYTES; };
    const u32 span_of_swizzle[] = {16, 128, 64, 32};
    start_ = field(0);
    span_stride_ = field(16);
    group_stride_ = field(32);
    span_bytes_ = span_of_swizzle[bits >> 62];
    if (transposed && span_bytes_ == CHUNK_BYTES) std::swap(span_stride_, group_stride_);
  }

  u32 address(u32 line, u32 byte) const {
    u32 span = byte >> std::countr_zero(span_bytes_);
    u32 span_start = start_ + line / 8 * group_stride_ + span * span_stride_ + line % 8 * span_bytes_;
    u32 plain = span_start + (byte & (span_bytes_ - 1));
    u32 swizzle = (plain / 128) & (span_bytes_ / CHUNK_BYTES - 1);
    return plain ^ (swizzle * CHUNK_BYTES);
  }

 private:
  u32 start_;
  u32 span_stride_;
  u32 group_stride_;
  u32 span_bytes_;
};

// Reads `size` rows of A or columns of B from shared memory. A line runs along the depth, unless it is transposed.
template <int SIZE>
void read_shared(const Step& step, int operand, int first, int size, bool transposed, Tile<SIZE>& tile) {
  Descriptor descriptor(step.read_uniform<u64>(operand), transposed);
  Type type = step.instruction.source;
  int depth = 8 * numbers_a_register(step);
  int lines = transposed ? depth : size;
  int line_length = transposed ? size : depth;
  int chunk_length = CHUNK_BYTES / type.bytes();
  for (int line = 0; line < lines; line++) {
    for (int start = 0; start < line_length; start += chunk_length) {
      u32 address = transposed ? descriptor.address(line, (first + start) * type.bytes())
                               : descriptor.address(first + line, start * type.bytes());
      const u8* chunk = step.memories.locate_shared(address, CHUNK_BYTES);
      step.memories.races.load(chunk, CHUNK_BYTES);
      for (int index = 0; index < chunk_length; index++) {
        u32 bits =
            type.width == 16 ? reinterpret_cast<const u16*>(chunk)[index] : reinterpret_cast<const u32*>(chunk)[index];
        float& number = transposed ? tile[line][start + index] : tile[start + index][line];
        number = decode(bits, type);
      }
    }
  }
}

// Sets the result to A @ B, plus the operand `addend` if that is not -1. Four registers hold 8 columns of the result.
template <int COLUMNS>
void accumulate(const Step& step, const Tile<ROWS>& a, const Tile<COLUMNS>& b, int depth, int addend) {
  for (int first_element = 0; first_element < step.element_count(0); first_element += 4) {
    int first_column = first_element * 2;
    float product[ROWS][8] = {};
    for (int k = 0; k < depth; k++) {
      for (int row = 0; row < ROWS; row++) {
#pragma omp simd
        for (int column = 0; column < 8; column++) {
          product[row][column] = std::fma(a[k][row], b[k][first_column + column], product[row][column]);
        }
      }
    }
    for (int corner = 0; corner < 4; corner++) {
      int element = first_element + corner;
      Lanes<float> sums{};
      if (addend >= 0) sums = read_reals<float>(step.warp, step.value(addend, element), FLOAT32);
      for (int lane = 0; lane < WARP_SIZE; lane++) {
        sums[lane] += product[corner / 2 * 8 + lane / QUAD][lane % QUAD * 2 + corner % 2];
      }
      step.write(std::bit_cast<Lanes<u32>>(sums), element);
    }
  }
}

void check_product(const Step& step) {
  Type sum = step.type();
  Type input = step.instruction.source;
  bool supported = sum.is_real() && sum.width == 32 && input.is_real() && input.width >= 16;
  if (!supported) throw Fault{"the mock lacks this instruction"};
  require_whole_warp(step);
}

// `mma d, a, b, c`
void warp_product(const Step& step) {
  check_product(step);
  Tile<ROWS> a;
  Tile<8> b;
  read_registers(step, 1, ROWS, a);
  read_registers(step, 2, 8, b);
  accumulate(step, a, b, step.element_count(2) * QUAD * numbers_a_register(step), 3);
}

// `wgmma d, a, b, keep_d, sign_a, sign_b, transpose_a, transpose_b`. With A in registers, there is no `transpose_a`.
void warpgroup_product(const Step& step) {
  check_product(step);
  if (step.read_uniform<i32>(4) != 1 || step.read_uniform<i32>(5) != 1) throw Fault{"the mock lacks negated operands"};
  auto flag = [&](int operand) { return operand < step.operand_count() && step.read_uniform<u32>(operand) & 1; };
  bool a_in_registers = step.element_count(1) > 1;
  Tile<ROWS> a;
  Tile<MAX_COLUMNS> b;
  step.memories.races.begin_instruction(step.instruction);
  if (a_in_registers) {
    read_registers(step, 1, ROWS, a);
  } else {
    read_shared(step, 1, step.warp.index % 4 * ROWS, ROWS, flag(6), a);
  }
  read_shared(step, 2, 0, step.element_count(0) * 2, flag(a_in_registers ? 6 : 7), b);
  accumulate(step, a, b, 8 * numbers_a_register(step), flag(3) ? 0 : -1);
}

// An 8 by 8 matrix of 16-bit numbers, whose bytes are those of a register.
using Square = std::array<std::array<u16, 8>, 8>;

Square transposed(const Square& square) {
  Square result;
  for (int row = 0; row < 8; row++) {
    for (int column = 0; column < 8; column++) result[column][row] = square[row][column];
  }
  return result;
}

// Each of the first lanes has the address of one row of the matrices.
Lanes<u8*> locate_rows(const Step& step, int operand, int matrices) {
  require_whole_warp(step);
  step.memories.races.begin_instruction(step.instruction);
  return step.memories.locate(step.space(), step.read_address(operand), CHUNK_BYTES, step.warp,
                              first_lanes(8 * matrices));
}

void load_matrices(const Step& step) {
  int matrices = step.element_count(0);
  Lanes<u8*> rows = locate_rows(step, 1, matrices);
  for (int matrix = 0; matrix < matrices; matrix++) {
    Square square;
    for (int row = 0; row < 8; row++) {
      const u8* place = rows[8 * matrix + row];
      step.memories.races.load(place, CHUNK_BYTES);
      memcpy(&square[row], place, CHUNK_BYTES);
    }
    if (step.has("trans")) square = transposed(square);
    step.write(std::bit_cast<Lanes<u32>>(square), matrix);
  }
}

void store_matrices(const Step& step) {
  int matrices = step.element_count(1);
  Lanes<u8*> rows = locate_rows(step, 0, matrices);
  for (int matrix = 0; matrix < matrices; matrix++) {
    auto square = std::bit_cast<Square>(step.read<u32>(1, matrix));
    if (step.has("trans")) square = transposed(square);
    for (int row = 0; row < 8; row++) {
      step.memories.races.store(rows[8 * matrix + row], reinterpret_cast<const u8*>(&square[row]), CHUNK_BYTES);
    }
  }
}

constexpr Operation TABLE[] = {
    {"mma", warp_product, Operation::WHOLE_WARP},
    {"wgmma", warpgroup_product, Operation::WHOLE_WARP},
    {"ldmatrix", load_matrices, Operation::WHOLE_WARP},
    {"stmatrix", store_matrices, Operation::WHOLE_WARP},
};

}  // namespace

const Operations MATRIX_OPERATIONS = TABLE;

// Copies a matrix into the float layouts of layout.py. Called from Python while a model loads, not from XLA.

#include "native/threads.h"

namespace packing {

constexpr int COLUMNS = 64, ROWS = 32;  // of a piece, which is turned within the cache

struct Source {
  XLA_FFI_DataType type;
  const char* data;
  int64_t depth, width, row_bytes, column_bytes;  // one of the two strides is the size of an element

  // With zeros outside the matrix.
  void read(int64_t row, int64_t column, float (&piece)[ROWS][COLUMNS]) const {
    const int rows = std::min<int64_t>(ROWS, depth - row), columns = std::min<int64_t>(COLUMNS, width - column);
    const char* corner = data + row * row_bytes + column * column_bytes;
    if (rows < ROWS || columns < COLUMNS) std::memset(piece, 0, sizeof piece);
    if (column_bytes == element_bytes(type)) {
      for (int k = 0; k < rows; k++) read_row(type, corner + k * row_bytes, columns, piece[k]);
      return;
    }
    for (int n = 0; n < columns; n++) {
      float line[ROWS];
      read_row(type, corner + n * column_bytes, rows, line);
      for (int k = 0; k < rows; k++) piece[k][n] = line[k];
    }
  }
};

void write(XLA_FFI_DataType type, char* to, int rows, const float (&piece)[ROWS][COLUMNS]) {
  if (type != XLA_FFI_DataType_BF16) return write_row(type, to, rows * COLUMNS, piece[0]);
  for (int k = 0; k < rows; k += 2) {
    for (int n = 0; n < COLUMNS; n += LANES) {
      const auto code = [&](int row) { return narrow<8, 7>(load(&piece[row][n]), 0x7F80); };
      store(to + 2 * k * COLUMNS + 4 * n, code(k) | code(k + 1) << 16);
    }
  }
}

}  // namespace packing

// A type is an index into (float32, float16, bfloat16).
EXPORT void accel_pack(const char* from, int64_t from_type, int64_t depth, int64_t width, int64_t row_bytes,
                       int64_t column_bytes, char* to, int64_t to_type) {
  using namespace packing;
  constexpr XLA_FFI_DataType TYPES[] = {XLA_FFI_DataType_F32, XLA_FFI_DataType_F16, XLA_FFI_DataType_BF16};
  const Source source{TYPES[from_type], from, depth, width, row_bytes, column_bytes};
  const XLA_FFI_DataType type = TYPES[to_type];
  const int64_t held = round_up(depth, type == XLA_FFI_DataType_BF16 ? 2 : 1);
  Team::get().run(ceil_div(width, COLUMNS), [&](int64_t panel) {
    for (int64_t row = 0; row < depth; row += ROWS) {
      float piece[ROWS][COLUMNS];
      source.read(row, panel * COLUMNS, piece);
      char* const place = to + (panel * held + row) * COLUMNS * element_bytes(type);
      write(type, place, std::min<int64_t>(ROWS, held - row), piece);
    }
  });
}

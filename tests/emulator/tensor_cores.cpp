// `mma.m16n8k16` and `ldmatrix.x4`. The layouts are written as CUTLASS's `mma_traits_sm80.hpp` has
// them, and not as hetr's kernels do: a lane and a value give a position, counted down the columns.
#include <cstring>

#include "emulator.h"

void multiply_fragments(bool is_bf16, Operands* const* lanes) {
  const Float type = is_bf16 ? Float::BF16 : Float::F16;
  float a[16 * 16], b[8 * 16];
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const int at = lane % 4 * 32 + lane / 4 + value % 2 * 16 + value / 2 % 2 * 8 + value / 4 * 128;
      a[at] = read_float((const uint16_t*)lanes[lane]->a + value, type);
    }
    for (int value = 0; value < 4; ++value) {
      const int at = lane % 4 * 16 + lane / 4 + value % 2 * 8 + value / 2 * 64;
      b[at] = read_float((const uint16_t*)lanes[lane]->b + value, type);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const int at = lane % 4 * 32 + lane / 4 + value % 2 * 16 + value / 2 * 8;
      for (int k = 0; k < 16; ++k) lanes[lane]->c[value] += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
    }
  }
}

void load_squares(bool transposes, Operands* const* lanes) {
  for (int lane = 0; lane < 32; ++lane) {
    if ((uintptr_t)lanes[lane]->row % 16) __builtin_trap();
    for (int value = 0; value < 8; ++value) {
      const int major = lane / 4, minor = lane % 4 * 2 + value % 2;
      const auto* row = (const uint16_t*)lanes[value / 2 * 8 + (transposes ? minor : major)]->row;
      memcpy((uint16_t*)lanes[lane]->a + value, row + (transposes ? major : minor), 2);
    }
  }
}

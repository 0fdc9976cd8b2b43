// What the libraries share.
#include <cmath>
#include <cstring>

#include "emulator.h"

static float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

double read_float(const void* at, Float type, bool as_tf32) {
  if (type == Float::F64) return *(const double*)at;
  if (type == Float::F32) {
    const uint32_t bits = *(const uint32_t*)at;
    return from_bits(as_tf32 ? (bits + 0x1000) & ~0x1fffu : bits);
  }
  const uint16_t bits = *(const uint16_t*)at;
  if (type == Float::BF16) return from_bits((uint32_t)bits << 16);
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31  ? (fraction ? NAN : INFINITY)
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

void write_float(void* at, Float type, double value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, (float)value);
  switch (type) {
    case Float::F64: *(double*)at = value; break;
    case Float::F32: *(float*)at = value; break;
    case Float::F16: *(_Float16*)at = (_Float16)(float)value; break;
    case Float::BF16:
      *(uint16_t*)at = std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

bool spoil(int gpu, const void* workspace, size_t bytes) {
  char* start = resolve(gpu, (CUdeviceptr)workspace, bytes);
  REQUIRE(start && (uintptr_t)workspace % 256 == 0, false);
  memset(start, 0xff, bytes);
  return true;
}

// What a kernel sees of the emulator: CUDA's built-ins, for the host's compiler. It includes no
// header, so that it compiles quickly and a kernel can use nothing that NVRTC lacks.
#pragma once

struct Coordinates {
  unsigned x;
};

// What one lane gives to an instruction of its whole warp, and gets from it.
struct Operands {
  unsigned a[4], b[2];
  float c[4];
  const void* row;
};
enum class Instruction { MMA_F16, MMA_BF16, LOAD, LOAD_TRANSPOSED };

// The thread that is running.
struct Machine {
  Coordinates thread, block, block_size;
  void (*barrier)();
  unsigned long long (*shuffle)(unsigned mask, unsigned long long bits, int lanes);
  void (*together)(Instruction, Operands*);
  // Without a source it writes zeros.
  void (*copy_async)(void* to, const void* from);
  void (*wait_for_copies)();
};

// A module has one of these for each kernel, named NAME_entry.
struct Entry {
  void (*call)(const unsigned long long* arguments);
  // One letter per parameter: `p` for a pointer and `n` for a number.
  const char* parameters;
  unsigned most_threads;
};

#ifdef EMULATED_KERNEL
extern "C" {
__attribute__((visibility("default"))) Machine* hetr_machine;

#define UNARY(name)     \
  float name##f(float); \
  double name(double);
#define BINARY(name)           \
  float name##f(float, float); \
  double name(double, double);
UNARY(fabs)
UNARY(floor)
UNARY(rint)
UNARY(sqrt)
UNARY(exp)
UNARY(expm1)
UNARY(log)
UNARY(log1p)
UNARY(sin)
UNARY(cos)
UNARY(atan)
UNARY(tanh)
UNARY(erf)
BINARY(fmod)
BINARY(pow)
BINARY(fmax)
UNARY(exp2)
float fmaf(float, float, float);
double fma(double, double, double);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ inline
#define memcpy __builtin_memcpy
#define __launch_bounds__(threads)
// Blocks run one after another.
#define __shared__ static
#define threadIdx hetr_machine->thread
#define blockIdx hetr_machine->block
#define blockDim hetr_machine->block_size
#define __syncthreads() hetr_machine->barrier()
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))

template <class T> static T __shfl_xor_sync(unsigned mask, T x, int lanes) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = hetr_machine->shuffle(mask, bits, lanes);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

// What `tensor_cores.cuh` writes in PTX.
template <bool IS_BF16>
static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  Operands own = {{a[0], a[1], a[2], a[3]}, {b0, b1}, {c[0], c[1], c[2], c[3]}, nullptr};
  hetr_machine->together(IS_BF16 ? Instruction::MMA_BF16 : Instruction::MMA_F16, &own);
  memcpy(c, own.c, sizeof c);
}

template <bool TRANSPOSES> static void load_squares(unsigned (&to)[4], const void* row) {
  Operands own = {{}, {}, {}, row};
  hetr_machine->together(TRANSPOSES ? Instruction::LOAD_TRANSPOSED : Instruction::LOAD, &own);
  memcpy(to, own.a, sizeof to);
}

#define copy_async(to, from, is_inside) hetr_machine->copy_async(to, (is_inside) ? from : nullptr)
#define wait_for_copies() hetr_machine->wait_for_copies()
#define fast_exp2 exp2f
#endif

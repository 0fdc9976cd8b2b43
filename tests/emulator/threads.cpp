// The threads of a block, as coroutines that take turns at barriers and at what a warp does together.

// The checked `longjmp` refuses to change stacks.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "emulator.h"

namespace {

constexpr unsigned MOST_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 256 << 10;

enum class State { READY, AT_BARRIER, AT_SHUFFLE, AT_INSTRUCTION, DONE };

struct Thread {
  jmp_buf place;
  bool exists;
  State state;
  unsigned long long offered, received;
  int lanes;
  Instruction instruction;
  Operands* operands;
  std::vector<std::pair<void*, const void*>> copies;
};

Thread threads[MOST_THREADS];
jmp_buf scheduler, escape;
const Entry* kernel;
const unsigned long long* arguments;
thread_local bool is_in_kernel;
struct sigaction earlier[NSIG];

// `swapcontext` would make a system call for each switch.
void pause(State state) {
  Thread& self = threads[machine.thread.x];
  self.state = state;
  if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

void work() {
  for (;; pause(State::DONE)) kernel->call(arguments);
}

void resume(unsigned number) {
  Thread& thread = threads[machine.thread.x = number];
  if (_setjmp(scheduler)) return;
  if (thread.exists) _longjmp(thread.place, 1);
  static ucontext_t start;
  getcontext(&start);
  static char* stacks[MOST_THREADS];
  if (!stacks[number]) stacks[number] = (char*)malloc(STACK_BYTES);
  start.uc_stack = {stacks[number], 0, STACK_BYTES};
  makecontext(&start, work, 0);
  thread.exists = true;
  setcontext(&start);
}

unsigned long long shuffle(unsigned mask, unsigned long long bits, int lanes) {
  if (mask != 0xffffffff || lanes < 0 || lanes >= (int)WARP) __builtin_trap();
  Thread& self = threads[machine.thread.x];
  self.offered = bits;
  self.lanes = lanes;
  pause(State::AT_SHUFFLE);
  return self.received;
}

void together(Instruction instruction, Operands* operands) {
  Thread& self = threads[machine.thread.x];
  self.instruction = instruction;
  self.operands = operands;
  pause(State::AT_INSTRUCTION);
}

// What it overwrites is lost at once, and the new bytes come as late as they may.
void copy_async(void* to, const void* from) {
  if (((uintptr_t)to | (uintptr_t)from) % 16) __builtin_trap();
  memset(to, 0xff, 16);
  threads[machine.thread.x].copies.push_back({to, from});
}

void wait_for_copies() {
  auto& copies = threads[machine.thread.x].copies;
  for (const auto& [to, from] : copies) from ? memcpy(to, from, 16) : memset(to, 0, 16);
  copies.clear();
}

bool execute(const Thread* warp) {
  const Instruction instruction = warp[0].instruction;
  Operands* lanes[WARP];
  for (unsigned lane = 0; lane < WARP; ++lane) {
    REQUIRE(warp[lane].instruction == instruction, false);
    lanes[lane] = warp[lane].operands;
  }
  if (instruction == Instruction::MMA_F16 || instruction == Instruction::MMA_BF16) {
    multiply_fragments(instruction == Instruction::MMA_BF16, lanes);
  } else {
    load_squares(instruction == Instruction::LOAD_TRANSPOSED, lanes);
  }
  return true;
}

// False if some threads wait for others that will never come.
bool run_block(unsigned size, bool backwards) {
  const auto count = [](unsigned first, unsigned end, State state) -> unsigned {
    return std::count_if(threads + first, threads + end,
                         [=](auto& it) { return it.state == state; });
  };
  for (;;) {
    // Each warp goes as far as it can before the next one starts.
    for (unsigned turn = 0, warps = (size + WARP - 1) / WARP; turn < warps; ++turn) {
      const unsigned first = (backwards ? warps - 1 - turn : turn) * WARP;
      const unsigned end = std::min(first + WARP, size);
      for (;;) {
        for (unsigned at = first; at < end; ++at) resume(backwards ? first + end - 1 - at : at);
        if (const unsigned executing = count(first, end, State::AT_INSTRUCTION)) {
          REQUIRE(executing == WARP && execute(threads + first), false);
          continue;
        }
        const unsigned shuffling = count(first, end, State::AT_SHUFFLE);
        if (shuffling == 0) break;
        REQUIRE(shuffling == WARP, false);
        for (unsigned at = first; at < end; ++at) {
          threads[at].received = threads[at ^ threads[at].lanes].offered;
        }
      }
    }
    const unsigned waiting = count(0, size, State::AT_BARRIER);
    if (waiting < size) return waiting == 0;
  }
}

// Kernels are compiled to trap at undefined behaviour, such as a misaligned access.
void on_signal(int signal, siginfo_t*, void*) {
  if (is_in_kernel) {
    _longjmp(escape, signal == SIGSEGV ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_LAUNCH_FAILED);
  }
  // The fault is the host's. It happens again, to whoever handled it before.
  sigaction(signal, &earlier[signal], nullptr);
}

void catch_faults() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  for (int signal : {SIGSEGV, SIGILL, SIGTRAP, SIGFPE})
    sigaction(signal, &action, &earlier[signal]);
}

CUresult run_blocks(unsigned blocks, unsigned size) {
  static bool backwards;
  backwards = !backwards;
  for (unsigned turn = 0; turn < blocks; ++turn) {
    machine.block.x = backwards ? blocks - 1 - turn : turn;
    REQUIRE(run_block(size, backwards ^ (turn & 1)), CUDA_ERROR_LAUNCH_TIMEOUT);
  }
  return CUDA_SUCCESS;
}

}  // namespace

Machine machine = {
    {}, {}, {}, [] { pause(State::AT_BARRIER); }, shuffle, together, copy_async, wait_for_copies};

CUresult run_grid(const Entry& entry, unsigned blocks, unsigned size,
                  const unsigned long long* all) {
  static std::once_flag once;
  std::call_once(once, catch_faults);
  kernel = &entry;
  arguments = all;
  machine.block_size.x = size;
  is_in_kernel = true;
  CUresult fault = (CUresult)_setjmp(escape);
  if (!fault) fault = run_blocks(blocks, size);
  is_in_kernel = false;
  if (fault) {
    for (Thread& thread : threads) thread.exists = false, thread.copies.clear();
  }
  return fault;
}

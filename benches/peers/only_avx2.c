// Preloaded into a program on x86-64 Linux, hides all vector instructions that came after AVX2.
// ONNX Runtime has no setting for that. CPUID is made to fault, and the handler answers for it.

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long allow_cpuid(int is_allowed) {
    return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2) != 0) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        b &= ~0xdc230000u; // AVX-512 F, DQ, IFMA, PF, ER, CD, BW and VL
        c &= ~0x00005842u; // VBMI, VBMI2, VNNI, BITALG and VPOPCNTDQ
        d &= ~0x03c0010cu; // 4VNNIW, 4FMAPS, VP2INTERSECT, FP16 and AMX
    } else if (leaf == 7 && subleaf == 1) {
        a = d = 0; // AVX-VNNI, bf16, AVX10 and their kin
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0) != 0) {
        perror("this machine cannot trap CPUID");
        _exit(1);
    }
}

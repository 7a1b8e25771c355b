#include "common/fold/fold.h"

#include <assert.h>
#include <stdatomic.h>

#include "common/base/basics.h"
#include "common/fold/variants.h"

/* A trainer's thread may flush denormals, round another way or trap. Each architecture has a way to
 * put the standard mode in force and then the caller's back, and kernels of its own. */
#if defined(__x86_64__)

#include <cpuid.h>
#include <xmmintrin.h>

typedef unsigned float_mode;

static float_mode enter_standard_mode(void) {
    float_mode callers = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | (callers & _MM_EXCEPT_MASK));
    return callers;
}

static void restore_mode(float_mode callers) {
    _mm_setcsr(callers);
}

static bool has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

static fold_kernel *const kernels[FOLD_VARIANT_COUNT] = {
    [FOLD_AVX512] = fold_avx512, [FOLD_AVX2] = fold_avx2, [FOLD_PLAIN] = fold_plain};

bool fold_variant_supported(enum fold_variant variant) {
    if (variant == FOLD_AVX512)
        return __builtin_cpu_supports("avx512f");
    if (variant == FOLD_AVX2)
        return __builtin_cpu_supports("avx2") && has_f16c();
    return kernels[variant];
}

#elif defined(__aarch64__)

typedef uint64_t float_mode;

static void restore_mode(float_mode callers) {
    __asm__ volatile("msr fpcr, %0" : : "r"(callers) : "memory");
}

static float_mode enter_standard_mode(void) {
    float_mode callers;
    __asm__ volatile("mrs %0, fpcr" : "=r"(callers));
    restore_mode(0);
    return callers;
}

static fold_kernel *const kernels[FOLD_VARIANT_COUNT] = {
    [FOLD_NEON] = fold_neon, [FOLD_PLAIN] = fold_plain};

bool fold_variant_supported(enum fold_variant variant) {
    return kernels[variant];
}

#else
#error "reknit runs on x86-64 and AArch64"
#endif

const char *fold_variant_name(enum fold_variant variant) {
    static const char *const names[FOLD_VARIANT_COUNT] = {"AVX-512", "AVX2", "NEON", "plain C"};
    return names[variant];
}

/* Remembered, because in a virtual machine asking the processor takes longer than a small fold. */
enum fold_variant fold_variant_best(void) {
    static _Atomic enum fold_variant known = FOLD_VARIANT_COUNT;
    enum fold_variant best = known;
    if (best == FOLD_VARIANT_COUNT) {
        for (best = 0; !fold_variant_supported(best);)
            best++;
        known = best;
    }
    return best;
}

void fold_run_part(enum fold_variant variant, const struct fold_task *task, size_t first,
                   size_t end) {
    assert(task->input_count <= MAX_SHARES);
    assert(!task->input_count || task->inputs[task->input_count - 1].share < MAX_SHARES);
    assert(dtype_is_float(task->output_dtype));
    assert(!task->compress || task->output_dtype != DTYPE_F64);
    float_mode callers = enter_standard_mode();
    kernels[variant](task, first, end);
    restore_mode(callers);
}

void fold_run(const struct fold_task *task) {
    fold_run_part(fold_variant_best(), task, 0, task->elements);
}

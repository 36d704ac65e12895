/* Which instruction sets this CPU runs. */
#include "hfq.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const hfq_isa hfq_avx512_bf16, hfq_avx512_vnni, hfq_avx512, hfq_avx2, hfq_neon_dot, hfq_neon, hfq_portable;

const hfq_isa *hfq_supported_isa(int index) {
    const hfq_isa *found[5];
    int count = 0;
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* no such CPU lacks F16C */
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (vnni && __builtin_cpu_supports("avx512vbmi") && hfq_cpu_multiplies_bfloat16())
        found[count++] = &hfq_avx512_bf16;
    if (vnni) found[count++] = &hfq_avx512_vnni;
    if (avx512) found[count++] = &hfq_avx512;
    if (avx2) found[count++] = &hfq_avx2;
#elif defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &hfq_neon_dot;
#elif defined(__ARM_FEATURE_DOTPROD)
    found[count++] = &hfq_neon_dot;
#endif
    found[count++] = &hfq_neon;
#endif
    found[count++] = &hfq_portable;
    return index >= 0 && index < count ? found[index] : NULL;
}

bool hfq_cpu_multiplies_bfloat16(void) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx512f") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP2) >> 14 & 1;
#else
    return false;
#endif
}

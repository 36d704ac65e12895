#if defined(__x86_64__)
#define ISA avx512_vnni
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#include "vnni.h"

#include "kernels.h"
#endif

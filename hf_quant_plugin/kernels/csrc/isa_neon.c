#if defined(__aarch64__)
#define ISA neon
#include "neon.h"

#include "kernels.h"
#endif

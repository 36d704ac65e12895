/* The little of libc that the kernels need, for Bochs, which emulates a whole PC. There is no operating system. */
#include <pthread.h>

#include "hfq.h"

#define CASES 0x1000000
#define HEAP 0x6000000

void run_cases(const uint8_t *data, int sets);

static void write_port(uint16_t port, const char *text) {
    for (; *text; text++) __asm__ volatile("outb %0, %1" : : "a"(*text), "d"(port));
}

void print(const char *text) { write_port(0xE9, text); }

void *memcpy(void *to, const void *from, size_t size) {
    void *at = to;
    __asm__ volatile("rep movsb" : "+D"(at), "+S"(from), "+c"(size) : : "memory");
    return to;
}

void *memset(void *to, int byte, size_t size) {
    void *at = to;
    __asm__ volatile("rep stosb" : "+D"(at), "+c"(size) : "a"(byte) : "memory");
    return to;
}

/* Blocks are freed in the reverse order of their allocation. */
static uintptr_t heap = HEAP;
void *malloc(size_t size) { return (void *)((heap += size) - size); }
void free(void *block) { heap = (uintptr_t)block; }

/* A thread that cannot start leaves its share to the caller. */
int pthread_create(pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *argument) { return 1; }
int pthread_join(pthread_t thread, void **result) { return 0; }

void start(void) {
    __builtin_cpu_init();
    run_cases((const uint8_t *)CASES, 2);
    write_port(0x8900, "Shutdown");
}

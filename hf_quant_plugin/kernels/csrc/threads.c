/* Sharing out work among threads. It runs on torch's own OpenMP team, since a second pool would compete with that
 * one, whose idle threads spin. */
#include <pthread.h>
#include <sched.h>
#include <time.h>

#include "hfq.h"

static _Atomic hfq_gomp_parallel gomp_parallel;

void hfq_use_openmp(hfq_gomp_parallel entry) { gomp_parallel = entry; }

/* Claims the next range of items for this thread, and returns false if none are left. Claims shrink toward the end:
 * long ones keep the prefetchers going, and short ones let threads finish together. */
bool hfq_claim(hfq_work *work, i64 *begin, i64 *end) {
    i64 next = atomic_load_explicit(&work->next, memory_order_relaxed);
    do {
        if (next >= work->count) return false;
        i64 share = round_up(ceil_div(work->count - next, 2 * work->threads - 1), work->unit);
        *end = min(next + min(share, work->most), work->count);
    } while (!atomic_compare_exchange_weak(&work->next, &next, *end));
    *begin = next;
    return true;
}

static void join(void *argument) {
    hfq_work *work = argument;
    i64 index = work->joined++;
    if (index < work->threads) work->run(work, work->scratch + index * work->scratch_size);
}

typedef struct {
    void (*function)(void *);
    void *argument;
} thread_start;

static void *start_thread(void *start) {
    ((thread_start *)start)->function(((thread_start *)start)->argument);
    return NULL;
}

/* Calls a function on this thread and on others, and returns when all have. `useful` threads would find work. */
static void in_parallel(void (*function)(void *), void *argument, i64 threads, i64 useful) {
    hfq_gomp_parallel parallel = gomp_parallel;
    /* Always the whole team: libgomp ends and restarts threads whenever its size changes. */
    if (parallel) return parallel(function, argument, (unsigned)threads, 0);
    /* Without OpenMP, threads live for one call. One that cannot start leaves its share to the others. */
    pthread_t helpers[16];
    thread_start start = {function, argument};
    i64 started = 0, wanted = min(min(threads, useful) - 1, 16);
    while (started < wanted && pthread_create(&helpers[started], NULL, start_thread, &start) == 0) started++;
    function(argument);
    while (started--) pthread_join(helpers[started], NULL);
}

/* Threads that stay awake for a token, which has hundreds of pieces of work of some microseconds each. The leader
 * opens a piece, works on it, closes it, and waits only for the helpers that are inside. So a helper that has lost
 * its core to another process holds nobody up, unless it has a claim. */
typedef struct {
    _Alignas(64) _Atomic i64 turn; /* odd while `work` is open, and negative at the end */
    hfq_work *work;
    _Alignas(64) _Atomic i64 inside;
    _Alignas(64) void (*lead)(void *);
    void *argument;
} team;

/* The team that this thread leads. */
static _Thread_local team *led;

/* A thread that has waited this long sleeps between its looks, which frees its core for the thread it waits for. */
#define PATIENT_NANOSECONDS 300000
/* A helper offers its core this often, between two pieces. If another process wants the core, it then gets it at a
 * moment when the helper has no claim. */
#define OFFER_NANOSECONDS 500000

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (i64)1000000000 + now.tv_nsec;
}

/* Waits until a counter is `value`, or with `differs` until it is not. Returns what it then is. */
static i64 wait_for(_Atomic i64 *counter, i64 value, bool differs) {
    for (i64 looks = 1, since = 0;; looks++) {
        const i64 found = *counter;
        if ((found != value) == differs) return found;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
        if (looks < 256) continue;
        if (!since) since = nanoseconds();
        if (nanoseconds() - since < PATIENT_NANOSECONDS) continue;
#if defined(_WIN32)
        sched_yield(); /* The shortest sleep there is a millisecond or more. */
#else
        nanosleep(&(struct timespec){0, 1000}, NULL);
#endif
    }
}

static void take_part(void *argument) {
    team *t = argument;
    if (led == t) {
        t->lead(t->argument);
        t->turn = -1;
        return;
    }
    for (i64 turn = 0, offered = nanoseconds(); (turn = wait_for(&t->turn, turn, true)) >= 0;) {
        if (turn % 2 == 0) continue;
        t->inside++;
        /* Either the leader sees this thread inside, or this thread sees that the piece is closed. */
        if (t->turn == turn) join(t->work);
        t->inside--;
        if (nanoseconds() - offered < OFFER_NANOSECONDS) continue;
        sched_yield();
        offered = nanoseconds();
    }
}

void hfq_lead_team(void (*lead)(void *), void *argument, i64 threads) {
    if (threads == 1 || led) return lead(argument);
    team t = {.lead = lead, .argument = argument};
    led = &t;
    in_parallel(take_part, &t, threads, threads);
    led = NULL;
}

void hfq_run(hfq_work *work) {
    if (work->threads == 1 || work->count <= work->unit) return join(work);
    team *t = led;
    if (!t) return in_parallel(join, work, work->threads, ceil_div(work->count, work->unit));
    /* The leader takes the first scratch memory, so that the work is done even if more helpers come than it needs. */
    work->joined = 1;
    t->work = work;
    t->turn++;
    work->run(work, work->scratch);
    t->turn++;
    wait_for(&t->inside, 0, false);
}

// Measures how fast this machine reads memory and multiplies, and prints the best of several tries as JSON.
// limits.py compiles it for the CPU at hand. Usage: limits THREADS
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512BW__)
#define WIDTH 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__) && defined(__FMA__)
#define WIDTH 32
#define X86(name) _mm256_##name
#elif defined(__aarch64__)
#define WIDTH 16
#else
#error "the limits are measured with AVX2, AVX-512 or NEON"
#endif

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef long long Bits __attribute__((vector_size(WIDTH)));

// CHAINS sums are in flight at once, which hides an instruction's latency and still fits the registers.
// OPAQUE stops the compiler from merging the sums or hoisting the products.
#ifdef X86
#include <immintrin.h>
#define CHAINS 12
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))
#define F32(sum, a, b) X86(fmadd_ps)((Floats)a, (Floats)b, sum)
#if defined(__AVX512VNNI__)
#define INT8(sum, a, b) _mm512_dpbusd_epi32(sum, a, b)
#elif defined(__AVXVNNI__)
#define INT8(sum, a, b) _mm256_dpbusd_avx_epi32(sum, a, b)
#else
#define INT8(sum, a, b) X86(add_epi16)(sum, X86(maddubs_epi16)(a, b))
#endif
#if defined(__AVX512BF16__)
#define BF16(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b)
#endif
#else
#include <arm_neon.h>
#define CHAINS 20
#define OPAQUE(value) __asm__ volatile("" : "+w"(value))
#define F32(sum, a, b) (Floats) vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b)
#if defined(__ARM_FEATURE_DOTPROD)
#define INT8(sum, a, b) (Bits) vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b)
#else
#define INT8(sum, a, b) (Bits) vmlal_high_s8(vmlal_s8((int16x8_t)sum, vget_low_s8((int8x16_t)a), \
                                                      vget_low_s8((int8x16_t)b)), (int8x16_t)a, (int8x16_t)b)
#endif
#endif

#define UNROLLED _Pragma("GCC unroll 32")
enum { LINE = 64, HUGE_PAGE = 2 << 20, BYTES = 1 << 30, STEPS = 1 << 22, TRIES = 3 };

typedef struct {
    const char *memory;
    size_t bytes;
    // How many streams are read at once, and how many bytes ahead each is prefetched.
    size_t streams, ahead;
} Work;

static void *read_memory(void *argument) {
    const Work work = *(Work *)argument;
    // The odd length keeps the streams out of each other's cache sets.
    const size_t length = work.bytes / work.streams / LINE * LINE - 17 * LINE;
    Bits sum = {0};
    for (size_t at = 0; at < length; at += LINE) {
        for (size_t stream = 0; stream < work.streams; stream++) {
            const char *line = work.memory + stream * length + at;
            if (work.ahead) __builtin_prefetch(line + work.ahead);
            UNROLLED for (int part = 0; part < LINE; part += WIDTH) sum ^= *(const Bits *)(line + part);
        }
    }
    OPAQUE(sum);
    return NULL;
}

#define MULTIPLIER(name, Sum, STEP)                                        \
    static void *name(void *unused) {                                      \
        Sum sums[CHAINS] = {0};                                            \
        Bits a = {0}, b = {0};                                             \
        OPAQUE(b);                                                         \
        for (long step = 0; step < STEPS; step++) {                        \
            UNROLLED for (int chain = 0; chain < CHAINS; chain++) {        \
                OPAQUE(a);                                                 \
                Sum sum = STEP(sums[chain], a, b);                         \
                OPAQUE(sum);                                               \
                sums[chain] = sum;                                         \
            }                                                              \
        }                                                                  \
        return unused;                                                     \
    }

MULTIPLIER(multiply_f32, Floats, F32)
MULTIPLIER(multiply_int8, Bits, INT8)
#ifdef BF16
MULTIPLIER(multiply_bf16, Floats, BF16)
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// Binds a thread to the CPU at this index among those that the process may use, if there is one.
static void pin(pthread_attr_t *attributes, int index) {
#ifdef __linux__
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus)) return;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &cpus) && index-- == 0) {
            CPU_ZERO(&cpus);
            CPU_SET(cpu, &cpus);
            pthread_attr_setaffinity_np(attributes, sizeof cpus, &cpus);
            return;
        }
    }
#endif
}

// The shortest time in which every thread does the work, each on its own part of the memory.
// Every other try is pinned: new threads may be left on one CPU, but neighbouring CPUs may share a core.
static double seconds(void *(*task)(void *), int threads, Work work) {
    double best = 1e9;
    for (int try = 0; try < TRIES; try++) {
        pthread_t ids[threads];
        Work parts[threads];
        const double start = now();
        for (int thread = 0; thread < threads; thread++) {
            parts[thread] = work;
            parts[thread].memory += thread * work.bytes;
            pthread_attr_t attributes;
            pthread_attr_init(&attributes);
            if (try % 2 == 0) pin(&attributes, thread);
            if (pthread_create(&ids[thread], &attributes, task, &parts[thread])) {
                fputs("cannot start a thread\n", stderr);
                exit(1);
            }
            pthread_attr_destroy(&attributes);
        }
        for (int thread = 0; thread < threads; thread++) pthread_join(ids[thread], NULL);
        const double took = now() - start;
        if (took < best) best = took;
    }
    return best;
}

int main(int count, char **words) {
    const int threads = count == 2 ? atoi(words[1]) : 0;
    char *memory = aligned_alloc(HUGE_PAGE, BYTES);
    if (threads < 1 || threads > 1024 || !memory) {
        fputs("this needs a number of threads from 1 to 1024, and 1 GiB of memory\n", stderr);
        return 1;
    }
#ifdef MADV_HUGEPAGE
    madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, BYTES);

    Work work = {memory, BYTES / threads / LINE * LINE, 1, 0};
    double read = 0;
    for (work.streams = 1; work.streams <= 8; work.streams *= 2) {
        for (work.ahead = 0; work.ahead <= 2048; work.ahead += 1024) {
            const double rate = (double)work.bytes * threads / seconds(read_memory, threads, work);
            if (rate > read) read = rate;
        }
    }

    const double bytes = (double)STEPS * CHAINS * WIDTH * threads;
    double bf16 = bytes / 4 / seconds(multiply_f32, threads, work);
#ifdef BF16
    // On some CPUs the instruction for bfloat16 is slower than widening to f32.
    const double paired = bytes / 2 / seconds(multiply_bf16, threads, work);
    if (paired > bf16) bf16 = paired;
#endif
    const double int8 = bytes / seconds(multiply_int8, threads, work);
    printf("{\"read\": %.0f, \"bf16\": %.0f, \"int8\": %.0f}\n", read, bf16, int8);
    return 0;
}

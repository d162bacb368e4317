/* Runs one block of a kernel that ptx.py has translated. The threads take turns, each up to its next barrier. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8, b8;   typedef uint16_t u16, b16; typedef uint32_t u32, b32; typedef uint64_t u64, b64;
typedef int8_t s8;        typedef int16_t s16;       typedef int32_t s32;       typedef int64_t s64;
typedef _Float16 f16;     typedef float f32;         typedef double f64;        typedef _Bool pred;

/* Every register has 64 bits. An instruction's type says how to read them. */
#define AS(type, bits) (((union { u64 all; type value; }){.all = (bits)}).value)
#define BITS(value) ({ union { u64 all; typeof(value) part; } both = {0}; both.part = (value); both.all; })

enum outcome { FINISHED, MISALIGNED_ACCESS, DIVERGENT_BARRIER, WAITING };
enum { MOST_THREADS = 1024 };

static struct thread { void *resume_at; u64 registers[REGISTERS]; } threads[MOST_THREADS];
static _Alignas(16) char shared_memory[48 * 1024];
static u64 shuffled[MOST_THREADS];

#define WAIT_AT(label) self->resume_at = &&label; return WAITING; label:
#define CHECK_ALIGNMENT(address, bytes) if ((address) % (bytes)) return MISALIGNED_ACCESS

/* A conversion to an integer saturates, and makes 0 of NaN. */
static inline long double saturated(long double x, long double low, long double high) {
    return x != x ? 0 : x < low ? low : x > high ? high : x;
}

/* Each hex digit of the selector picks one of eight bytes. Its top bit asks for that byte's sign instead. */
static inline u32 permuted(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, selector >>= 4) {
        s8 byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * place;
    }
    return result;
}

/* The approximate instructions have the worst errors that PTX documents. A root comes out too small and a
   reciprocal too large, so that in a quotient by a root the two errors add up. */
static inline f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

/* The relative error is at most 2^-23. */
static inline f32 approximate_sqrt(f32 x) {
    f64 lowest = sqrt(x) * (1 - 0x1p-23);
    return (f32)lowest < lowest ? nextafterf(lowest, INFINITY) : lowest;
}

/* The error is at most one unit in the last place. */
static inline f32 approximate_rcp(f32 x) {
    f64 exact = 1 / fabs(x);
    if (!isnormal(exact)) return 1 / x;
    f64 highest = exact + fmax(ldexp(1, ilogb(exact) - 23), 0x1p-149);
    return copysignf(exact < 0x1p128 && (f32)highest > highest ? nextafterf(highest, 0) : highest, x);
}

static enum outcome advance(struct thread *self, const u64 *arguments, u32 tid, u32 ctaid, u32 nctaid);

enum outcome run_block(const u64 *arguments, u32 count, u32 ctaid, u32 nctaid) {
    for (u32 tid = 0; tid < count; tid++) threads[tid].resume_at = 0;
    enum outcome first;
    do {
        for (u32 tid = 0; tid < count; tid++) {
            enum outcome own = advance(&threads[tid], arguments, tid, ctaid, nctaid);
            if (own == MISALIGNED_ACCESS) return own;
            if (tid == 0) first = own;
            if (own != first || threads[tid].resume_at != threads[0].resume_at) return DIVERGENT_BARRIER;
        }
    } while (first == WAITING);
    return FINISHED;
}

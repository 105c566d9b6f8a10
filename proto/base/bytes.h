/* Borrowed bytes, little-endian integers at any alignment, and small helpers. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define LIKELY(x) __builtin_expect(!!(x), 1)
#define UNLIKELY(x) __builtin_expect(!!(x), 0)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member)                                                        \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit)-1) / (unit) * (unit))

/* Runs its body with `i` as the number of each bit that is set in a 32-bit mask, lowest first. */
#define EACH_BIT(i, mask)                                                                          \
    for (uint32_t i##_left = (mask), i;                                                            \
         i##_left && ((i) = (uint32_t)__builtin_ctz(i##_left), true); i##_left &= i##_left - 1)

enum { CACHE_LINE = 64 };

struct bytes {
    const uint8_t *data;
    size_t size;
};

static inline struct bytes bytes_of(const void *data, size_t size)
{
    return (struct bytes){data, size};
}

static inline bool bytes_equal(struct bytes a, struct bytes b)
{
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

#define DEFINE_LITTLE_ENDIAN(bits)                                                                 \
    static inline uint##bits##_t load_u##bits(const void *at)                                      \
    {                                                                                              \
        uint##bits##_t n;                                                                          \
        memcpy(&n, at, sizeof n);                                                                  \
        return le##bits##toh(n);                                                                   \
    }                                                                                              \
    static inline void store_u##bits(void *at, uint##bits##_t n)                                   \
    {                                                                                              \
        n = htole##bits(n);                                                                        \
        memcpy(at, &n, sizeof n);                                                                  \
    }
DEFINE_LITTLE_ENDIAN(16)
DEFINE_LITTLE_ENDIAN(32)
DEFINE_LITTLE_ENDIAN(64)
#undef DEFINE_LITTLE_ENDIAN

static inline uint64_t reverse_bits(uint64_t n)
{
    n = (n & 0x5555555555555555) << 1 | (n >> 1 & 0x5555555555555555);
    n = (n & 0x3333333333333333) << 2 | (n >> 2 & 0x3333333333333333);
    n = (n & 0x0f0f0f0f0f0f0f0f) << 4 | (n >> 4 & 0x0f0f0f0f0f0f0f0f);
    return __builtin_bswap64(n);
}

/* Takes a line over from the CPU that read it last, ahead of a store. Never faults. */
static inline void prefetch_for_store(const void *at)
{
#if defined(__x86_64__)
    /* The builtin gives this only with -mprfchw. Processors that lack it ignore it. */
    __asm__("prefetchw (%0)" : : "r"(at));
#else
    __builtin_prefetch(at, 1);
#endif
}

/* memcpy without the call for the sizes that keys and small values mostly have. */
static inline void copy_small(void *to, const void *from, size_t size)
{
    uint8_t *out = to;
    const uint8_t *in = from;

    if (LIKELY(size - 16 <= 16)) {
        memcpy(out, in, 16);
        memcpy(out + size - 16, in + size - 16, 16);
    } else if (size - 8 <= 8) {
        memcpy(out, in, 8);
        memcpy(out + size - 8, in + size - 8, 8);
    } else if (size - 32 <= 32) {
        memcpy(out, in, 32);
        memcpy(out + size - 32, in + size - 32, 32);
    } else if (size > 0) {
        memcpy(out, in, size);
    }
}

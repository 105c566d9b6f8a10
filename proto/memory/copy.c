#include "proto/memory/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "proto/base/bytes.h"

#ifdef __SSE2__
/*
 * All loads come first. On Intel, a load waits for an earlier store at the same offset of any page,
 * and so breaks up the line's write. A numpy array, which starts 16 bytes into its page, would be
 * filled some 25 times more slowly.
 */
static inline void stream_line(__m128i *to, const __m128i *from)
{
    __m128i parts[CACHE_LINE / sizeof(__m128i)];

#pragma GCC unroll 4
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        parts[i] = _mm_loadu_si128(from + i);
#pragma GCC unroll 4
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        _mm_stream_si128(to + i, parts[i]);
}
#endif

static inline __attribute__((always_inline)) void stream(uint8_t *to, const uint8_t *from,
                                                         size_t size, const uint8_t *next)
{
    size_t done = 0;

#ifdef __SSE2__
    done = MIN(size, -(uintptr_t)to % CACHE_LINE);
    memcpy(to, from, done);
    for (; size - done >= CACHE_LINE; done += CACHE_LINE) {
        if (next)
            _mm_prefetch(next + done, _MM_HINT_T1);
        stream_line((__m128i *)(to + done), (const __m128i *)(from + done));
    }
    _mm_sfence();
#else
    (void)next;
#endif
    memcpy(to + done, from + done, size - done);
}

void copy_past_cache(uint8_t *to, const uint8_t *from, size_t size)
{
    stream(to, from, size, NULL);
}

void copy_piece_past_cache(uint8_t *to, const uint8_t *from, size_t size, const uint8_t *next)
{
    stream(to, from, size, next);
}

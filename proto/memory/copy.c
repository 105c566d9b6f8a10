#include "proto/memory/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "proto/base/bytes.h"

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
#pragma GCC unroll 4
        for (size_t at = done; at < done + CACHE_LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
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

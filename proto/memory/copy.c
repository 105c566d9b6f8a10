#include "proto/memory/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "proto/base/bytes.h"

void copy_past_cache(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t done = 0;

#ifdef __SSE2__
    done = MIN(size, -(uintptr_t)to % CACHE_LINE);
    memcpy(to, from, done);
    for (; size - done >= CACHE_LINE; done += CACHE_LINE) {
#pragma GCC unroll 4
        for (size_t at = done; at < done + CACHE_LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, size - done);
}

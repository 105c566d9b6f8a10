/* Copies of bytes that no CPU is about to read. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A value of this size would push what matters out of the cache, so it is written past it. */
enum { STREAMED_SIZE = 256 << 10 };

/* Also spares the CPU reading each line that it is about to overwrite. */
void copy_past_cache(uint8_t *to, const uint8_t *from, size_t size);

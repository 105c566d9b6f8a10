/* Copies of bytes that no CPU is about to read. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A value of this size would push what matters out of the cache, so it is written past it. */
enum { STREAMED_SIZE = 256 << 10 };

/* Also spares the CPU reading each line that it is about to overwrite. */
void copy_past_cache(uint8_t *to, const uint8_t *from, size_t size);

/*
 * The same for one piece of a scattered value, while it prefetches as many bytes at `next`, which
 * may be any address. A CPU takes a while to see that it is reading in sequence, and starts over at
 * each piece. Up to SHORT_PIECE_SIZE, that would cost as much as a third of the copy's speed.
 */
enum { SHORT_PIECE_SIZE = 128 << 10 };
void copy_piece_past_cache(uint8_t *to, const uint8_t *from, size_t size, const uint8_t *next);

/* The words and numbers of a command line, read as memcached reads them. */
#pragma once

#include "proto/base/bytes.h"

/* Takes the next word off *rest. Only spaces part words. Empty at the end. */
static inline struct bytes mc_next_word(struct bytes *rest)
{
    const uint8_t *at = rest->data;
    const uint8_t *end = at + rest->size;

    while (at < end && *at == ' ')
        at++;
    const uint8_t *start = at;
    while (end - at >= 8) {
        uint64_t unlike = load_u64(at) ^ UINT64_C(0x2020202020202020);
        /* The lowest bit set marks the first byte that was a space. */
        uint64_t spaces =
            (unlike - UINT64_C(0x0101010101010101)) & ~unlike & UINT64_C(0x8080808080808080);

        if (spaces) {
            at += __builtin_ctzll(spaces) / 8;
            break;
        }
        at += 8;
    }
    while (at < end && *at != ' ')
        at++;
    *rest = bytes_of(at, (size_t)(end - at));
    return bytes_of(start, (size_t)(at - start));
}

static inline bool mc_word_is(struct bytes word, const char *text)
{
    return bytes_equal(word, bytes_of(text, strlen(text)));
}

/*
 * A decimal number may have white space before it, a sign, and anything after further white
 * space. mc_read_u32() keeps the low bits of what fits in 64.
 */
bool mc_read_u64(struct bytes text, uint64_t *number);
bool mc_read_u32(struct bytes text, uint32_t *number);
bool mc_read_i64(struct bytes text, int64_t *number);

enum { MC_MAX_DIGITS = 20 };

/* Writes number in decimal, and returns the end. */
static inline uint8_t *mc_write_number(uint8_t *out, uint64_t number)
{
    size_t digits = 1;

    for (uint64_t rest = number; rest >= 10; rest /= 10)
        digits++;
    for (size_t i = digits; i > 0; i--, number /= 10)
        out[i - 1] = (uint8_t)('0' + number % 10);
    return out + digits;
}

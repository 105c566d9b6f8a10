/* What the dialects write and read their text with. */
#pragma once

#include "client/kvbench/dialect.h"

enum { MAX_DIGITS = 20 };

#define LITERAL(text) bytes_of(text, sizeof(text) - 1)

static inline uint8_t *put(uint8_t *out, struct bytes bytes)
{
    copy_small(out, bytes.data, bytes.size);
    return out + bytes.size;
}

static inline uint8_t *put_number(uint8_t *out, uint64_t number)
{
    uint8_t digits[MAX_DIGITS];
    size_t first = sizeof digits;

    do {
        digits[--first] = (uint8_t)('0' + number % 10);
        number /= 10;
    } while (number > 0);
    while (first < sizeof digits)
        *out++ = digits[first++];
    return out;
}

/* Steps over prefix, if text starts with it. */
static inline bool take(struct bytes *text, struct bytes prefix)
{
    if (text->size < prefix.size || memcmp(text->data, prefix.data, prefix.size) != 0)
        return false;
    *text = bytes_of(text->data + prefix.size, text->size - prefix.size);
    return true;
}

static inline bool take_number(struct bytes *text, uint64_t *number)
{
    size_t digits = 0;

    *number = 0;
    while (digits < MIN(text->size, MAX_DIGITS - 1) && (unsigned)(text->data[digits] - '0') < 10)
        *number = *number * 10 + (uint64_t)(text->data[digits++] - '0');
    *text = bytes_of(text->data + digits, text->size - digits);
    return digits > 0;
}

/* Returns STATUS_PROTOCOL. */
enum status dialect_unexpected(const struct dialect *dialect, struct bytes line, struct error *err);

#include "daemon/front/memcached/commands/words.h"

static bool is_space(uint8_t c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

static bool read_magnitude(struct bytes text, uint64_t *magnitude, bool *negative)
{
    size_t at = 0;
    uint64_t sum = 0;

    while (at < text.size && is_space(text.data[at]))
        at++;
    *negative = at < text.size && text.data[at] == '-';
    if (*negative || (at < text.size && text.data[at] == '+'))
        at++;

    size_t first = at;
    for (; at < text.size && text.data[at] >= '0' && text.data[at] <= '9'; at++)
        if (__builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, text.data[at] - '0', &sum))
            return false;
    *magnitude = sum;
    return at > first && (at == text.size || text.data[at] == '\0' || is_space(text.data[at]));
}

bool mc_read_u64(struct bytes text, uint64_t *number)
{
    uint64_t magnitude;
    bool negative;

    /* memcached lets a negative number wrap, and refuses it only if its top bit is then set. */
    if (!read_magnitude(text, &magnitude, &negative) || (negative && -magnitude > INT64_MAX))
        return false;
    *number = negative ? -magnitude : magnitude;
    return true;
}

bool mc_read_u32(struct bytes text, uint32_t *number)
{
    uint64_t wide;

    if (!mc_read_u64(text, &wide))
        return false;
    *number = (uint32_t)wide;
    return true;
}

bool mc_read_i64(struct bytes text, int64_t *number)
{
    uint64_t magnitude;
    bool negative;

    if (!read_magnitude(text, &magnitude, &negative) || magnitude > (uint64_t)INT64_MAX + negative)
        return false;
    *number = (int64_t)(negative ? -magnitude : magnitude);
    return true;
}

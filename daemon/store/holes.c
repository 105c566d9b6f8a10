#include "daemon/store/holes.h"

/* bits is not 0. */
static uint32_t lowest_bit(span_bits bits)
{
    uint64_t low = (uint64_t)bits;

    return (uint32_t)(low ? __builtin_ctzll(low) : 64 + __builtin_ctzll((uint64_t)(bits >> 64)));
}

static uint32_t highest_bit(span_bits bits)
{
    uint64_t high = (uint64_t)(bits >> 64);

    return (uint32_t)(high ? 127 - __builtin_clzll(high) : 63 - __builtin_clzll((uint64_t)bits));
}

static uint32_t count_bits(span_bits bits)
{
    return (uint32_t)(__builtin_popcountll((uint64_t)bits) +
                      __builtin_popcountll((uint64_t)(bits >> 64)));
}

uint32_t span_next_hole(span_bits *bits, uint32_t *first)
{
    *first = lowest_bit(*bits);
    span_bits taken = ~(*bits >> *first);
    uint32_t length = taken ? lowest_bit(taken) : SPAN_UNITS;

    *bits &= *bits + ((span_bits)1 << *first);
    return length;
}

void holes_init(struct holes *holes)
{
    holes->lengths = 0;
    holes->units = 0;
    for (size_t i = 0; i < SPAN_UNITS; i++)
        list_init(&holes->spans[i]);
}

void holes_file(struct holes *holes, struct page_span *span)
{
    span->longest = 0;
    for (span_bits rest = span->free; rest;) {
        uint32_t first;
        uint32_t length = span_next_hole(&rest, &first);

        span->longest = MAX(span->longest, length);
    }
    if (span->longest == 0)
        return;
    list_append(&holes->spans[span->longest - 1], &span->link);
    holes->lengths |= span_range(span->longest - 1, 1);
    holes->units += count_bits(span->free);
}

void holes_unfile(struct holes *holes, struct page_span *span)
{
    if (span->longest == 0)
        return;
    list_remove(&span->link);
    if (list_is_empty(&holes->spans[span->longest - 1]))
        holes->lengths &= ~span_range(span->longest - 1, 1);
    holes->units -= count_bits(span->free);
    span->longest = 0;
}

struct page_span *holes_fit(const struct holes *holes, uint32_t count)
{
    span_bits enough = holes->lengths >> (count - 1);

    if (!enough)
        return NULL;
    return LIST_FIRST_OF(&holes->spans[count - 1 + lowest_bit(enough)], struct page_span, link);
}

struct page_span *holes_longest(const struct holes *holes, uint32_t skip)
{
    for (span_bits rest = holes->lengths; rest;) {
        uint32_t list = highest_bit(rest);

        LIST_EACH (node, &holes->spans[list]) {
            if (skip-- == 0)
                return CONTAINER_OF(node, struct page_span, link);
        }
        rest &= ~span_range(list, 1);
    }
    return NULL;
}

uint32_t holes_take(struct holes *holes, struct page_span *span, uint32_t count)
{
    uint32_t best_first = 0;
    uint32_t best_length = UINT32_MAX;

    for (span_bits rest = span->free; rest && best_length != count;) {
        uint32_t first;
        uint32_t length = span_next_hole(&rest, &first);

        if (length >= count && length < best_length) {
            best_first = first;
            best_length = length;
        }
    }
    holes_unfile(holes, span);
    span->free &= ~span_range(best_first, count);
    holes_file(holes, span);
    return best_first;
}

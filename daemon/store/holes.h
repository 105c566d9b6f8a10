/*
 * Best fit in constant time. A span is up to 128 units with a bit for each that is free, and is
 * filed under the length of its longest hole. The pool keeps blocks this way, and partitions pages.
 */
#pragma once

#include "proto/base/list.h"

enum { SPAN_UNITS = 128 };

typedef unsigned __int128 span_bits;

struct page_span {
    struct list link;
    span_bits free;
    uint32_t longest; /* that it is filed under, or 0 */
};

struct holes {
    span_bits lengths; /* which lists are not empty */
    uint64_t units;    /* free in the spans that are filed */
    struct list spans[SPAN_UNITS];
};

/* count is 1 to SPAN_UNITS. */
static inline span_bits span_range(uint32_t first, uint32_t count)
{
    return ~(span_bits)0 >> ((SPAN_UNITS - count) % SPAN_UNITS) << first;
}

/* Removes the lowest hole from *bits, which is not 0, and returns its length. */
uint32_t span_next_hole(span_bits *bits, uint32_t *first);

void holes_init(struct holes *holes);

/* A span's bits may change only while it is not filed. A full span is never filed. */
void holes_file(struct holes *holes, struct page_span *span);
void holes_unfile(struct holes *holes, struct page_span *span);

/* The span with the shortest longest hole of at least count units, or NULL. */
struct page_span *holes_fit(const struct holes *holes, uint32_t count);

/* The span that comes after `skip` others in the order of longest hole first, or NULL. */
struct page_span *holes_longest(const struct holes *holes, uint32_t skip);

/* Takes count units, at most span->longest, and returns the first. */
uint32_t holes_take(struct holes *holes, struct page_span *span, uint32_t count);

/*
 * Reads a trace as a stream of keys. A line is one key, or in a trace of blocks one request, as the
 * numbers of its blocks. Threads: one at a time.
 */
#pragma once

#include <stdio.h>

#include "kvd.h"
#include "proto/base/bytes.h"
#include "proto/base/error.h"

struct trace {
    FILE *file;
    const char *name;
    uint64_t line;
    uint64_t keys;
    size_t max_key_size;
    bool of_blocks;
    bool after_cr;
    bool within_line;
    uint64_t key_line;    /* of the last key */
    bool starts_its_line; /* the last key does */
    uint8_t key[KVD_MAX_KEY_SIZE];
};

/* path is borrowed until trace_close(); "-" is standard input. */
enum status trace_open(struct trace *trace, const char *path, bool of_blocks, size_t max_key_size,
                       struct error *err);
void trace_close(struct trace *trace);

/*
 * Returns STATUS_NOT_FOUND at the end, and if a signal interrupts the wait for input. The key is
 * valid until the next call.
 */
enum status trace_next(struct trace *trace, struct bytes *key, struct error *err);

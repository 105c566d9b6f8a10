/* Reads a trace of one key a line, as a stream. Threads: one at a time. */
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
    bool after_cr;
    uint8_t key[KVD_MAX_KEY_SIZE];
};

/* path is borrowed until trace_close(); "-" is standard input. */
enum status trace_open(struct trace *trace, const char *path, size_t max_key_size,
                       struct error *err);
void trace_close(struct trace *trace);

/*
 * Returns STATUS_NOT_FOUND at the end, and if a signal interrupts the wait for input. The key is
 * valid until the next call.
 */
enum status trace_next(struct trace *trace, struct bytes *key, struct error *err);

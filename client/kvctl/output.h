/* Results on standard output; errors and progress on standard error. For the one thread. */
#pragma once

#include <jansson.h>

#include "proto/base/bytes.h"
#include "proto/base/limits.h"

/* One line on standard error. Escape users' bytes first. */
void report(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The escaped form of a key, valid to the end of the enclosing block. */
enum { KEY_TEXT_SIZE = 4 * WIRE_MAX_KEY + 1 };
char *key_text(char out[KEY_TEXT_SIZE], struct bytes key);
#define KEY_TEXT(key) key_text((char[KEY_TEXT_SIZE]){0}, (key))

/* False once any write to standard output has failed, which is reported once. */
bool output_bytes(struct bytes bytes);
bool output_escaped(struct bytes bytes);
bool output_flush(void);

/* Flushes, and if standard output is a file, waits until it is on disk. */
bool output_sync(void);

/* Prints it on one line and releases it. NULL, from a failed allocation, counts as a failure. */
bool output_json(json_t *value);

/* A JSON string, even from text that is not UTF-8. */
json_t *json_text(const char *text);

/* A line that a terminal sees rewritten, and a log sees every few seconds. */
struct progress {
    const char *verb; /* "dumped" */
    bool quiet;
    uint64_t keys;
    uint64_t bytes;
    uint64_t started_ns;
    uint64_t shown_ns;
};

struct progress progress_start(const char *verb, bool quiet);
void progress_show(struct progress *progress);
void progress_finish(const struct progress *progress);

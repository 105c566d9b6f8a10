/*
 * Verifies one file from its start, and finds the stretches of whole changes in it. This is the
 * one place that tells a torn tail from damage. Threads: one at a time.
 */
#pragma once

#include "daemon/persist/recovery/reader.h"

#define SOURCE_OPEN_ENDED UINT64_MAX

/* A file to recover from, as the manifest describes it. */
struct source {
    struct file_id id;
    uint32_t workers; /* when it was written; 0 with no manifest, when salt is unknown too */
    uint64_t salt;
    uint64_t size; /* SOURCE_OPEN_ENDED for one that was being written, and may be torn */
};

/* It fits a reader's buffer. The data of its last change may lie beyond it. */
struct file_stretch {
    uint64_t start;
    uint32_t size;
    uint64_t span; /* with that data */
};

struct survey {
    const struct source *source;
    bool salvage; /* damage is passed over, and is no error */
    bool quiet;   /* another survey of the same file tells the log */

    struct reader reader;
    uint64_t offset; /* once done, the end of what is whole, or 0 if even the header is not */
    bool done;
    bool damaged;
    uint64_t damage_end;
};

/* Set the first three fields, and zero the rest. Damage is STATUS_INVALID. */
enum status survey_open(struct survey *survey, struct disk *disk, struct error *err);
void survey_close(struct survey *survey);

/* Finds the next stretch, which may be empty. */
enum status survey_next(struct survey *survey, struct file_stretch *stretch, struct error *err);

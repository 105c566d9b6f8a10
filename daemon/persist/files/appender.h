/*
 * Appends a queue's changes to a file: copies them to a buffer, seals them, and writes it.
 *
 * After STATUS_STORAGE nothing is lost, and the call may be made again.
 * Threads: one at a time, which also owns the feed.
 */
#pragma once

#include "daemon/base/counters.h"
#include "daemon/changes/queue.h"
#include "daemon/persist/files/manifest.h"
#include "proto/memory/gpu.h"

/* How far a queue has been appended to files. */
struct feed {
    struct change_cursor cursor;
    uint64_t taken_bytes; /* in the terms of change_queue_bytes() */
    bool in_value;        /* the change at the cursor is taken, and some parts of its value */
    uint32_t value_offset;
};

struct appender {
    struct disk *disk;
    struct gpu *gpu; /* that holds values, or NULL */
    struct counters *counters;

    struct disk_file *file; /* or NULL */
    struct file_name name;
    uint64_t salt;

    uint8_t *buffer;
    uint64_t base;  /* where the buffer lies in the file; aligned */
    size_t written; /* how much of it is in the file */
    size_t filled;
};

/* Set disk, gpu and counters first, and zero the rest. A size of 0 creates the file. */
enum status appender_open(struct appender *appender, struct file_id file,
                          const struct file_header *header, uint64_t size, struct error *err);

/* Drops what was not written. Does nothing to one that is closed. */
void appender_close(struct appender *appender);

static inline uint64_t appender_size(const struct appender *appender)
{
    return appender->base + appender->filled;
}

/* Takes up to a buffer of changes towards a head that was shown, and writes it if it is full. */
enum status appender_take(struct appender *appender, struct feed *feed, uint64_t head,
                          struct error *err);

/* Takes the changes and throws them away. */
void appender_discard(struct feed *feed, uint64_t head);

enum status appender_flush(struct appender *appender, struct error *err);

/* Flushes too. */
enum status appender_sync(struct appender *appender, struct error *err);

/* Cuts the file to what it holds, which gives back the room that was set aside, and syncs it. */
enum status appender_finish(struct appender *appender, struct error *err);

/* Right after a sync, between two changes: writes a CHANGE_SYNCED. */
enum status appender_note_sync(struct appender *appender, struct error *err);

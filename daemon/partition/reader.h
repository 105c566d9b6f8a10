/*
 * A reader of a partition's changes, such as its journal. It follows them with a cursor, and has a
 * say before each is made, so that a change that it could not keep is never made at all.
 *
 * Threads: the partition's worker. Only the cursor may be handed to another thread.
 */
#pragma once

#include "daemon/changes/queue.h"

struct partition;
struct change_reader;

/* Readers keep this much back from writes, so that a write that was let in can evict for room. */
enum { READER_EVICTION_ROOM = 16 << 10 };

/* Sizes and limits are in the terms of change_queue_bytes(). */
struct change_reader_ops {
    /*
     * Whether it can take a change of this size: a CHANGE_DELETE, or CHANGE_PUT for any other.
     * STATUS_AGAIN: not yet, and it will wake the worker. On STATUS_OK, *limit says up to where
     * further small changes of any kind need not ask.
     */
    enum status (*admit)(struct change_reader *reader, enum change_kind kind, uint64_t size,
                         uint64_t *limit);

    /* Whether it can take this many bytes now, for an eviction and the write that needs it. */
    bool (*admit_eviction)(struct change_reader *reader, uint64_t size);

    /* Once a turn of the worker's loop. Returns whether it has more to do at once. */
    bool (*step)(struct change_reader *reader, uint64_t now_ns);

    /* When step() next has work if nothing else happens, or NEVER. */
    uint64_t (*next_step_ns)(const struct change_reader *reader);

    /*
     * Whether the changes up to a position would outlast a crash, as far as it ever makes them. If
     * not, it sees to that now, and wakes the worker afterwards. May be NULL.
     */
    bool (*hurry)(struct change_reader *reader, uint64_t position);
};

struct change_reader {
    const struct change_reader_ops *ops;
    struct change_cursor *cursor;

    /*
     * The position up to which it has made changes safe, or NULL if replies do not wait for it.
     * Any thread may raise it, with release order, and must then wake the worker.
     */
    const _Atomic uint64_t *safe;

    struct change_reader *next; /* the partition sets this */
};

/*
 * Starts the reader's cursor at the next change. The first reader makes the partition's queue, with
 * this capacity, so a partition that has none spends nothing on changes.
 */
enum status partition_add_reader(struct partition *partition, struct change_reader *reader,
                                 size_t capacity, struct error *err);
void partition_remove_reader(struct partition *partition, struct change_reader *reader);

/* The queue that the readers follow. */
struct change_queue *partition_changes(struct partition *partition);

/* Takes back the limit that a reader gave, so that the next write asks again. */
void partition_ask_readers_again(struct partition *partition);

/* Opens a second queue on the partition's keys, for changes/scan.h. */
enum status partition_open_scan(struct partition *partition, struct change_queue *queue,
                                size_t capacity, struct error *err);

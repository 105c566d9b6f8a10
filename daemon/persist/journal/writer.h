/*
 * The disk's side of one worker: writes and syncs its journal, sets room aside for it, and turns
 * its scans into snapshots. Each step does at most a few blocking calls.
 *
 * Threads: one at a time, beside the worker.
 */
#pragma once

#include "daemon/persist/files/appender.h"
#include "daemon/persist/files/directory.h"
#include "daemon/persist/journal/shared.h"

struct journal_writer {
    struct journal_shared *shared;
    struct directory *directory;
    uint64_t (*now_ns)(void);
    struct worker_files files;

    struct appender journal;
    uint64_t round_head; /* what is being written; a commit or a new file comes between rounds */
    uint64_t sync_head;  /* what the snapshot needs synced */
    bool stuck;          /* even room that was set aside is not there */
    uint64_t retry_ns;

    uint64_t allocated;     /* how far the journal has room set aside */
    uint64_t lacking_bytes; /* while credit is refused: the free space that would do */
    uint64_t refused_at;    /* and the change_queue_bytes() of that time */
    uint64_t recheck_ns;

    struct appender snapshot;
    uint64_t snapshot_synced;
};

/* Set the first four fields and those that appender_open() asks for; then call this. */
enum status writer_open(struct journal_writer *writer, uint64_t journal_size, struct error *err);

/*
 * Unless it sets *worked, it has nothing to do until it is woken, or until writer_next_ns().
 * A failure means that the disk has failed, and that the daemon must stop.
 */
enum status writer_step(struct journal_writer *writer, uint64_t now_ns, bool *worked,
                        struct error *err);
uint64_t writer_next_ns(const struct journal_writer *writer);

/* After the worker has stopped: gives up any compaction, and writes and syncs all changes. */
enum status writer_finish(struct journal_writer *writer, struct error *err);

/* Writes nothing. */
void writer_close(struct journal_writer *writer);

/* The rest is for the writer's own files. */

#define WRITER_RETRY_NS UINT64_C(250000000)

enum {
    WRITER_NOTE_ROOM = 4 << 10,    /* for CHANGE_SYNCED records, which no credit covers */
    WRITER_MAX_UNSYNCED = 64 << 20 /* of one file, so that no sync takes long */
};

/* credit.c: keeps room set aside ahead of the worker, or tells it that there is none. */
enum status credit_step(struct journal_writer *writer, uint64_t now_ns, struct error *err);
void credit_refuse(struct journal_writer *writer, uint64_t from, const char *why);

/* Where the journal will end once all credit is used. */
uint64_t credit_end(const struct journal_writer *writer, uint64_t journal_size);

/* snapshot.c. Sets *worked if it did. */
enum status snapshot_step(struct journal_writer *writer, bool *worked, struct error *err);
void snapshot_abandon(struct journal_writer *writer);

/* writer.c: closes the journal, if there is one, and starts the next. Only between rounds. */
enum status writer_start_journal(struct journal_writer *writer, struct error *err);

/* Tells the worker and the counters how large the files are. */
void writer_show_sizes(struct journal_writer *writer);

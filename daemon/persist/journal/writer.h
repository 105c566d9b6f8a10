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
    struct reserve *reserve;
    uint64_t (*now_ns)(void);
    struct worker_files files;
    uint64_t most_ahead; /* of credit that nobody has asked for */

    struct appender journal;
    uint64_t round_head; /* what is being written; a commit or a new file comes between rounds */
    uint64_t sync_head;  /* what the snapshot needs synced */
    bool stuck;          /* even room that was set aside is not there */
    uint64_t retry_ns;

    uint64_t allocated;      /* how far the journal has room set aside */
    uint64_t snapshot_bound; /* once all credit for puts is used */
    struct claim claimed;    /* as the reserve has it */
    uint64_t lacking_bytes;  /* while puts are refused: the spare room that would do */
    uint64_t refused_at;     /* and the change_queue_bytes() of that time */
    uint64_t review_ns;
    bool compacted_for_removals; /* or tried to: another would not help them */

    struct appender snapshot;
    uint64_t snapshot_synced;
    uint64_t snapshot_room; /* that is set aside in it */
    bool frees_removals;    /* it began after removals ran out of room, and replaces all files */
    bool said_put_off;
};

/*
 * Set the first six fields and those that appender_open() asks for; then call this. It makes the
 * worker's first claim, and every writer must have made its own before any takes a step.
 */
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

/* grant.c: keeps room set aside ahead of the worker, or tells it that there is none. */
enum status grant_step(struct journal_writer *writer, uint64_t now_ns, struct error *err);
void grant_refuse_all(struct journal_writer *writer, const char *why);

/* Brings the claim and the reserve up to date, and ends a refusal if there is room again. */
enum status grant_review(struct journal_writer *writer, uint64_t now_ns, struct error *err);
struct claim grant_claim(struct journal_writer *writer);

/* Where the journal will end once all credit is used. */
uint64_t grant_end(const struct journal_writer *writer, uint64_t journal_size);

/* snapshot.c. Sets *worked if it did. */
enum status snapshot_step(struct journal_writer *writer, bool *worked, struct error *err);
void snapshot_abandon(struct journal_writer *writer);

/* writer.c: closes the journal, if there is one, and starts the next. Only between rounds. */
enum status writer_start_journal(struct journal_writer *writer, struct error *err);

/* Tells the worker and the counters how large the files are. */
void writer_show_sizes(struct journal_writer *writer);

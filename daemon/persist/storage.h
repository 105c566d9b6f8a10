/*
 * Persistence for a set of partitions, with no thread, clock or file I/O of its own:
 *
 *     storage_open, then the partitions' steps and storage_write_step, storage_stop, storage_close
 *
 * Leaving out storage_stop() is a crash. Threads: one, except where noted.
 */
#pragma once

#include "daemon/partition/partition.h"
#include "daemon/persist/files/disk.h"
#include "proto/memory/gpu.h"
#include "proto/placement/placement.h"

struct storage;

enum storage_mode { STORAGE_ALWAYS, STORAGE_SECOND, STORAGE_SHUTDOWN, STORAGE_SALVAGE };

/* Long work in steps, with one part for each worker. The parts may run at the same time. */
struct task {
    const char *name; /* "loading" or "saving" */
    uint32_t parts;
    uint64_t total_bytes; /* counts a file once for each part that reads it */
    uint64_t file_bytes;  /* counts it once */
    _Atomic uint64_t done_bytes;
    /* Sets *done. A part that is done must still be stepped, to give memory to the others. */
    enum status (*step)(struct task *task, uint32_t part, bool *done, struct error *err);
};

struct storage_worker {
    struct partition *partition;
    struct counters *counters;
};

/* All that it points to must outlive the storage. */
struct storage_config {
    struct disk *disk;
    enum storage_mode mode;
    struct pool *pool;
    const struct storage_worker *workers; /* with empty stores */
    uint32_t worker_count;
    struct gpu *gpu; /* that holds values, or NULL */
    size_t memory;   /* for messages */
    bool evict;
    bool keeps_expired; /* in a managed cluster only a key's primary decides that it has expired */
    /* Primaries ask how much room the disk has, so it is measured even while nothing is written. */
    bool watches_room;
    const struct members *members;
    uint32_t node;

    uint64_t random; /* names a new directory */
    uint64_t unix_ms;
    uint64_t (*now_ns)(void);

    /* Each worker's buffers, and the room that its files get beyond the live data. 0: the usual. */
    size_t buffer_size; /* a power of two, 32 KiB or more */
    uint64_t slack;

    /* Any thread calls these, to have partition_step() or storage_write_step() run soon. */
    void (*wake_worker)(void *context, uint32_t worker);
    void (*wake_writer)(void *context, uint32_t worker);
    /*
     * Steps all parts until all are done or one fails. If it is NULL, or gives STATUS_LIMIT for
     * want of threads, they are stepped in turn on the caller's thread.
     */
    enum status (*run)(void *context, struct task *task, struct error *err);
    void *context;
};

/*
 * Loads the stores. Data that is refused is left as it was. STORAGE_SALVAGE does all its work
 * here, and is only closed afterwards.
 */
enum status storage_open(const struct storage_config *config, struct storage **opened,
                         struct error *err);

/*
 * One thread for each worker. If it sets *worked, call again at once, and otherwise after
 * wake_writer or at storage_next_write_ns(). A failure means that the disk has failed, and that the
 * daemon must die.
 */
enum status storage_write_step(struct storage *storage, uint32_t worker, uint64_t now_ns,
                               bool *worked, struct error *err);
uint64_t storage_next_write_ns(const struct storage *storage, uint32_t worker);

/* Any thread, every STORAGE_RENEW_NS. Keeps the bound on versions ahead of the stores. */
#define STORAGE_RENEW_NS UINT64_C(600000000000)
enum status storage_renew(struct storage *storage, uint64_t now_ns, struct error *err);

/* Once workers and writers have stopped: puts everything on the disk. */
enum status storage_stop(struct storage *storage, struct error *err);

/* Stops following the partitions, so it comes before they close. Writes nothing. */
void storage_close(struct storage *storage);

/*
 * The disk tier: a log of large values that all of a node's partitions share, cut into files of one
 * size. It has no thread, clock or file I/O of its own:
 *
 *     tier_open, tier_commit, then the partitions' steps and tier_io_step, tier_save, tier_close
 *
 * Once it is committed, leaving out tier_save() is a crash, and the next start finds it empty.
 * Threads: one, except where noted.
 */
#pragma once

#include "daemon/partition/partition.h"
#include "daemon/persist/files/disk.h"
#include "proto/memory/gpu.h"

enum {
    TIER_MOST_FILES = 128,
    TIER_BUFFER_SIZE = 1 << 20 /* of each thread that does I/O; aligned to DISK_ALIGNMENT */
};

struct disk_tier;

struct tier_partition {
    struct partition *partition;
    struct counters *counters; /* its worker's */
};

/* All that it points to must outlive the tier, except `partitions`. */
struct tier_config {
    struct disk *disk;
    uint64_t size; /* 512 KiB or more */
    uint32_t min_value;
    size_t memory;
    size_t gpu_memory;
    const struct tier_partition *partitions; /* with empty stores */
    uint32_t partition_count;
    struct gpu *gpu;           /* that holds values, or NULL */
    struct counters *counters; /* the shared set */

    /* The node's storage.dir, or NULL. A saved tier is used only if that has not changed since. */
    struct disk *storage;
    bool starts_empty; /* and is never saved */

    uint64_t (*now_ns)(void); /* any thread */
    /* Any thread calls these, to have partition_step() or tier_io_step() run soon. */
    void (*wake_worker)(void *context, uint32_t worker);
    void (*wake_io)(void *context, enum disk_direction direction);
    void (*progress)(void *context); /* while it opens; may be NULL */
    void *context;
};

/* Gives the stores the keys that the last run saved, so it comes before storage.dir is loaded. */
enum status tier_open(const struct tier_config *config, struct disk_tier **opened,
                      struct error *err);

/*
 * Removes the saved keys, and the files that they do not need, from the disk. Comes before any key
 * changes. Up to here the directory is as the last run left it.
 */
enum status tier_commit(struct disk_tier *tier, struct error *err);

/*
 * Any number of threads. Reads or writes one value, or removes one file, and blocks meanwhile.
 * Returns false if there was nothing to do, and is then next called after wake_io.
 */
bool tier_io_step(struct disk_tier *tier, enum disk_direction direction, uint8_t *buffer);

/*
 * Once the workers and the I/O threads have stopped, and storage.dir has been saved: writes the
 * large values that are still in memory, and then the keys. After a failure the tier is lost.
 */
enum status tier_save(struct disk_tier *tier, struct error *err);

/*
 * Any thread. Has the oldest file's keys evicted, and the file removed soon after. Returns false if
 * that is under way already, or if no other file is left.
 */
bool tier_give_up_oldest_file(struct disk_tier *tier);

/* Any thread. When a read, a write or the save last got further, or 0. */
uint64_t tier_progress_ns(const struct disk_tier *tier);

/* No thread may be in tier_io_step(), and no session open. Comes before the partitions close. */
void tier_close(struct disk_tier *tier);

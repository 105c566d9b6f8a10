/* The tier's state, and what its files offer each other. */
#pragma once

#include <pthread.h>

#include "daemon/base/assert.h"
#include "daemon/tier/tier.h"

enum { JOB_BUCKETS = 256, DIRECTIONS = 2 };

/* The place of a value in memory whose write has failed. It lies below every floor. */
enum { PLACE_LOST = 1 };

/* A job's result is 0, an errno value, or one of these. */
enum { RESULT_DAMAGED = -1, RESULT_GPU_FAILED = -2 };

/* The write or the load of one value. While in_io is set, an I/O thread may have it. */
struct tier_job {
    struct list queued; /* under the tier's lock: for an I/O thread, and then for its worker */
    struct tier_worker *worker;
    enum disk_direction direction;
    struct extent *extent; /* pinned; NULL while a load has no room */
    uint32_t size;
    uint64_t at;
    uint64_t checksum; /* for a write, the I/O thread sets it */
    int result;        /* the I/O thread sets it */

    /* Of a load that an I/O thread has begun: when it did so, or last read a stretch. */
    atomic_bool is_begun; /* set under the tier's lock, after moved_ns */
    _Atomic uint64_t moved_ns;

    /* The worker's alone. */
    struct list listed; /* in the list of its stage */
    struct list hashed;
    struct list waits;
    bool in_io;
    bool is_lost;    /* a load that has failed, or was given up */
    bool spares_key; /* it was given up before it reached the disk, so its key stays */
    bool is_fetched; /* the node itself needs the value, whether or not a client waits */
    uint64_t since_ns;
    uint32_t key_size;
    uint8_t key[];
};

/* One partition's part. Threads: its worker, except where noted. */
struct tier_worker {
    _Alignas(CACHE_LINE) struct partition_disk hooks;
    struct disk_tier *tier;
    struct partition *partition;
    struct store *store;
    struct counters *counters;
    uint64_t now_ns;
    uint64_t floor; /* the last that its store was told */
    uint64_t job_count;
    uint64_t next_log_ns;

    struct list writing;
    uint64_t writing_bytes;
    uint64_t blocked_since_ns; /* when eviction began to wait for the disk, or 0 */
    uint64_t asked_ns;         /* when eviction last asked for a write */
    uint64_t waited_ns;        /* how long it has waited lately; this shrinks as time passes */
    uint64_t rewrite_bytes;    /* the allowance for writing values that are on disk already */

    /* The stages of a load. */
    struct list waiting; /* it has no room in memory yet */
    struct list reading; /* it has been submitted to the I/O threads */
    struct list ending;  /* its waits and its key have yet to learn the outcome */
    uint64_t reading_bytes;
    uint64_t loaded_ns;  /* when a load last went well */
    uint64_t stalled_ns; /* when one was last given up because of the disk */
    uint64_t review_ns;  /* when the loads are next searched for abandoned and overdue ones */
    bool has_new_load;

    struct list jobs[JOB_BUCKETS]; /* all of them, by place */

    /* Any thread. */
    _Alignas(CACHE_LINE) struct list done; /* under the tier's lock */
    atomic_bool has_done;
    _Atomic uint64_t cleared; /* it has no stub and no job below this place */
};

/*
 * A place is an offset in an endless log, of which file n holds the part from n * file_size on.
 * The first file is number 1, so that no value has the place 0.
 */
struct disk_tier {
    struct tier_config config;
    uint64_t file_size;
    uint64_t most_files;
    struct tier_worker *workers;
    atomic_bool is_committed; /* before that, nothing is written */

    /* Never held during I/O. The three numbers change under it, and only grow. */
    pthread_mutex_t lock;
    struct list queues[DIRECTIONS];
    _Atomic uint64_t first_file; /* the oldest that may exist */
    _Atomic uint64_t floor;      /* values below it are given up; the start of a file */
    _Atomic uint64_t head;       /* the next value's place */

    _Atomic uint64_t moved_ns[DIRECTIONS]; /* when a stretch was last read, or written */
    _Atomic uint64_t saved_ns;             /* when the save last got further in any other way */
    _Atomic uint64_t host_backlog;         /* the bytes that all workers' writes have pinned */
    _Atomic uint64_t gpu_backlog;
    _Atomic uint64_t backlog_since_ns; /* when a write last found its backlog empty */

    pthread_mutex_t files_lock; /* held to make or remove a file, so never by a worker */
    _Atomic(struct disk_file *) files[TIER_MOST_FILES];
};

static inline uint64_t padded_size(uint32_t size)
{
    return ROUND_UP((uint64_t)size, DISK_ALIGNMENT);
}

static inline uint64_t tier_capacity(const struct disk_tier *tier)
{
    return tier->most_files * tier->file_size;
}

/* A larger value would push out too many others at once. */
static inline bool tier_takes(const struct disk_tier *tier, uint32_t size)
{
    return size >= tier->config.min_value && size <= tier_capacity(tier) / 4;
}

static inline void tier_note_saving(struct disk_tier *tier)
{
    tier->saved_ns = tier->config.now_ns();
}

static inline struct bytes job_key(const struct tier_job *job)
{
    return bytes_of(job->key, job->key_size);
}

/* space.c: places in the log. Any thread. */

/* Sets the files' size, to `wanted` if that suits disk.size. Returns whether it did. */
bool space_divide(struct disk_tier *tier, uint64_t wanted);
void space_begin(struct disk_tier *tier, uint64_t floor, uint64_t head);

/* Returns 0 if the oldest files have to go first, which it has then asked for. */
uint64_t space_take(struct disk_tier *tier, uint32_t size);
void space_raise_floor(struct disk_tier *tier, uint64_t floor);
void space_note_removal(struct disk_tier *tier);

/* files.c: the files of values. Any thread but a worker. */
struct tier_file_name {
    char text[DISK_NAME_SIZE];
};
struct tier_file_name files_name(uint64_t number);

/* Opens the files between the floor and the head. */
enum status files_open(struct disk_tier *tier, struct error *err);

/* Removes the tier's files that lie outside that range, such as those that a crash leaves. */
enum status files_sweep(struct disk_tier *tier, struct error *err);

/* For a write, it makes the file if need be. Returns 0 or an errno value. */
int files_get(struct disk_tier *tier, uint64_t number, enum disk_direction direction,
              struct disk_file **file);

/* Removes the oldest file if every worker is done with it. Returns whether it did. */
bool files_remove_oldest(struct disk_tier *tier);
enum status files_sync(struct disk_tier *tier, struct error *err);
void files_close(struct disk_tier *tier);

/* io.c. io_run() sets the job's result, and logs a failure. */
void io_submit(struct tier_job *job);

/* Takes a submitted job back. False if an I/O thread has begun it. */
bool io_withdraw(struct tier_job *job);
void io_run(struct disk_tier *tier, struct tier_job *job, uint8_t *buffer);

/* worker.c */
void tier_worker_open(struct disk_tier *tier, uint32_t index);
void tier_worker_close(struct tier_worker *worker);
bool tier_worker_take_done(struct tier_worker *worker);

/* Whether a trouble that may last is due for another line in the log. */
bool tier_worker_may_log(struct tier_worker *worker);

/* Returns NULL if there is no memory. */
struct tier_job *job_open(struct tier_worker *worker, enum disk_direction direction,
                          struct bytes key, uint32_t size);
void job_set_place(struct tier_job *job, uint64_t at);
struct tier_job *job_find(struct tier_worker *worker, enum disk_direction direction, uint64_t at);
void job_move(struct tier_job *job, struct list *stage);
struct lookup job_lookup(const struct tier_job *job);
void job_close(struct tier_job *job);

/* spill.c */
enum spill_result spill_value(struct store_disk *hooks, struct bytes key, const struct item *item,
                              struct disk_place *place);
bool spill_frees_soon(const struct store_disk *hooks);
void spill_take_done(struct tier_job *job);

/* load.c. A load with no `wait` is for the node itself, and is never taken for abandoned. */
bool load_value(struct partition_disk *hooks, struct bytes key, const struct item *item,
                struct value_wait *wait);
void load_take_done(struct tier_job *job);
bool load_step(struct tier_worker *worker);
uint64_t load_next_step_ns(const struct tier_worker *worker);

/* restore.c */
enum status restore_all(struct disk_tier *tier, struct error *err);

/* Removes the index and syncs the directory, so that no later start can use it. */
enum status restore_remove_index(struct disk_tier *tier, struct error *err);

/* fingerprint.c: a checksum that any run on a storage.dir changes. It is 0 only for NULL. */
enum status fingerprint_of(struct disk *storage, uint64_t *fingerprint, struct error *err);

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/persist/private.h"
#include "daemon/persist/recovery/loader.h"
#include "proto/base/clock.h"
#include "proto/base/units.h"

/* Three files a worker, and without a manifest, what a crash may have left beside them. */
enum { MAX_SOURCES = 5 * WIRE_MAX_WORKERS };

struct recovery {
    struct task task;
    struct storage *storage;
    struct source sources[MAX_SOURCES];
    size_t source_count;
    bool too_many;
    struct loader loaders[];
};

static void add_source(struct recovery *recovery, struct file_id id, uint64_t size)
{
    const struct manifest *manifest = &recovery->storage->directory.manifest;

    if (id.number != 0)
        recovery->sources[recovery->source_count++] =
            (struct source){id, manifest->workers, manifest_salt(manifest, id), size};
}

static void add_listed_sources(struct recovery *recovery)
{
    const struct manifest *manifest = &recovery->storage->directory.manifest;

    for (uint32_t i = 0; i < manifest->workers; i++) {
        const struct worker_files *files = &manifest->files[i];

        add_source(recovery, (struct file_id){FILE_JOURNAL, i, files->journal}, SOURCE_OPEN_ENDED);
        add_source(recovery, (struct file_id){FILE_JOURNAL, i, files->closed}, files->closed_size);
        add_source(recovery, (struct file_id){FILE_SNAPSHOT, i, files->snapshot},
                   files->snapshot_size);
    }
}

static void add_found_source(void *context, struct file_id id)
{
    struct recovery *recovery = context;
    struct manifest *manifest = &recovery->storage->directory.manifest;

    manifest->next_number = MAX(manifest->next_number, id.number + 1);
    if (recovery->source_count == MAX_SOURCES)
        recovery->too_many = true;
    else
        recovery->sources[recovery->source_count++] =
            (struct source){.id = id, .size = SOURCE_OPEN_ENDED};
}

/* A journal is newer than the snapshot that has its number. */
static int newest_first(const void *left, const void *right)
{
    const struct file_id *a = &((const struct source *)left)->id;
    const struct file_id *b = &((const struct source *)right)->id;

    if (a->number != b->number)
        return a->number > b->number ? -1 : 1;
    if (a->kind != b->kind)
        return a->kind == FILE_JOURNAL ? -1 : 1;
    return (a->worker > b->worker) - (a->worker < b->worker);
}

/* `fault` says why the manifest cannot be used. Without it, only salvage goes by the names. */
static enum status plan_without_manifest(struct recovery *recovery, const struct error *fault,
                                         struct error *err)
{
    struct storage *storage = recovery->storage;

    storage->directory.manifest = (struct manifest){
        .id = storage->config.random, .next_number = 1, .workers = storage->config.worker_count};

    enum status status = directory_list(&storage->directory, add_found_source, recovery, err);
    if (status != STATUS_OK)
        return status;
    storage->is_new = fault->status == STATUS_NOT_FOUND && recovery->source_count == 0;
    if (storage->is_new)
        return STATUS_OK;
    if (storage->config.mode != STORAGE_SALVAGE)
        return FAIL(err, STATUS_INVALID, "%s", fault->text);
    if (recovery->too_many)
        return FAIL(err, STATUS_LIMIT,
                    "%s has more than %d journals and snapshots; move away those of other stores",
                    storage->config.disk->path, MAX_SOURCES);

    log_warning("%s", fault->text);
    storage->damaged = true;
    qsort(recovery->sources, recovery->source_count, sizeof recovery->sources[0], newest_first);
    return STATUS_OK;
}

static enum status plan(struct recovery *recovery, struct error *err)
{
    struct storage *storage = recovery->storage;
    struct manifest *manifest = &storage->directory.manifest;
    enum status status = directory_read(&storage->directory, err);

    if (status == STATUS_NOT_FOUND || status == STATUS_INVALID) {
        struct error fault = *err;

        status = plan_without_manifest(recovery, &fault, err);
    } else if (status == STATUS_OK) {
        add_listed_sources(recovery);
        status = manifest_check_members(manifest, storage->config.members,
                                        storage->config.members->names[storage->config.node],
                                        storage->config.disk->path, err);
    }
    manifest->members = *storage->config.members;
    memcpy(manifest->node, manifest->members.names[storage->config.node], WIRE_NAME_SIZE);
    return status;
}

static enum status load_step(struct task *task, uint32_t part, bool *done, struct error *err)
{
    struct loader *loader = &CONTAINER_OF(task, struct recovery, task)->loaders[part];
    uint64_t before = loader->done_bytes;
    enum status status = loader_step(loader, done, err);

    /* Another partition may be waiting for memory that this one can give back. */
    store_step(loader->replay.store);
    atomic_fetch_add_explicit(&task->done_bytes, loader->done_bytes - before, memory_order_relaxed);
    return status;
}

static void prepare_loader(struct recovery *recovery, uint32_t worker)
{
    const struct storage_config *config = &recovery->storage->config;
    struct store *store = partition_store_to_fill(config->workers[worker].partition);

    /* An eviction now would have no journal to go to. */
    store_set_evict(store, false);
    store_set_time(store, config->unix_ms);
    recovery->loaders[worker] = (struct loader){
        .disk = config->disk,
        .sources = recovery->sources,
        .source_count = recovery->source_count,
        .salvage = config->mode == STORAGE_SALVAGE,
        .replay = {.store = store,
                   .gpu = config->gpu,
                   .worker = worker,
                   .workers = config->worker_count,
                   .now_ms = config->keeps_expired ? 0 : config->unix_ms,
                   .may_drop = config->evict},
    };
    loader_add_sizes(&recovery->loaders[worker], &recovery->task.total_bytes,
                     &recovery->task.file_bytes);
}

static void collect_results(struct recovery *recovery)
{
    struct storage *storage = recovery->storage;
    const struct storage_config *config = &storage->config;
    uint64_t next_version = storage->directory.manifest.version_limit;

    for (uint32_t i = 0; i < config->worker_count; i++) {
        struct loader *loader = &recovery->loaders[i];

        loader_close(loader);
        storage->damaged |= loader->damaged;
        storage->dropped_keys += loader->replay.dropped;
        storage->workers[i].journal_size = loader->journal_size;
        next_version = MAX(next_version, loader->replay.next_version);
    }
    for (uint32_t i = 0; i < config->worker_count; i++) {
        store_skip_versions(recovery->loaders[i].replay.store, next_version);
        store_set_evict(recovery->loaders[i].replay.store, config->evict);
    }
    /* The same keys may pack a little worse next time, and must still fit. */
    pool_keep_margin(config->pool);
}

static enum status load(struct recovery *recovery, struct error *err)
{
    struct storage *storage = recovery->storage;
    const struct storage_config *config = &storage->config;
    char size[UNITS_TEXT_SIZE];
    char memory[UNITS_TEXT_SIZE];

    for (uint32_t i = 0; i < config->worker_count; i++)
        prepare_loader(recovery, i);

    enum status status = storage_run(storage, &recovery->task, err);
    collect_results(recovery);
    if (status == STATUS_FULL)
        return FAIL(err, STATUS_FULL,
                    "the data in %s (%s of files) is too large for memory = %s; raise memory, or "
                    "set when_full = \"evict\" to keep only what fits; no file was changed",
                    config->disk->path, units_format_bytes(size, recovery->task.file_bytes),
                    units_format_size(memory, config->memory));
    return status;
}

static void report(const struct storage *storage, uint64_t started_ns)
{
    const struct storage_config *config = &storage->config;
    uint64_t keys = 0;

    for (uint32_t i = 0; i < config->worker_count; i++) {
        struct store_stats stats;

        store_read_stats(partition_store(config->workers[i].partition), &stats);
        keys += stats.keys;
    }
    log_info("loaded %" PRIu64 " keys from %s in %.2f s", keys, config->disk->path,
             (double)(config->now_ns() - started_ns) / (double)NS_PER_S);
    if (storage->dropped_keys > 0)
        log_warning("%" PRIu64 " more did not fit in memory, and are evicted",
                    storage->dropped_keys);
}

enum status load_all(struct storage *storage, struct error *err)
{
    uint32_t workers = storage->config.worker_count;
    uint64_t started_ns = storage->config.now_ns();
    struct recovery *recovery = calloc(1, sizeof *recovery + workers * sizeof(struct loader));

    if (!recovery)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to load storage.dir; free some");
    recovery->task = (struct task){.name = "loading", .parts = workers, .step = load_step};
    recovery->storage = storage;

    enum status status = plan(recovery, err);
    if (status == STATUS_OK)
        status = load(recovery, err);
    free(recovery);

    if (status == STATUS_INVALID)
        return FAIL(err, status,
                    "%s; no file was changed: restore a backup, or run kvd --salvage with the same "
                    "settings to keep what verifies",
                    err->text);
    if (status == STATUS_OK && !storage->is_new)
        report(storage, started_ns);
    else if (status == STATUS_OK && storage->config.mode != STORAGE_SALVAGE)
        log_warning("%s holds no data, so this is a new, empty store; if it should not be, stop "
                    "kvd and check storage.dir and that its disk is mounted",
                    storage->config.disk->path);
    return status;
}

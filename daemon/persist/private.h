/* What the files behind storage.h share. */
#pragma once

#include "daemon/persist/journal/journal.h"
#include "daemon/persist/journal/tally.h"
#include "daemon/persist/journal/writer.h"
#include "daemon/persist/storage.h"

struct worker_storage {
    struct journal_shared shared;
    struct journal *journal;
    struct tally tally; /* in its place, with STORAGE_SHUTDOWN */
    _Alignas(CACHE_LINE) struct journal_writer writer;
    uint64_t journal_size; /* as loaded */
};

struct storage {
    struct storage_config config;
    struct directory directory;
    struct reserve reserve;
    struct worker_storage *workers;

    /* What loading found. */
    bool is_new;
    bool damaged;
    uint64_t dropped_keys;
};

enum status storage_run(struct storage *storage, struct task *task, struct error *err);

/* A closed appender for one worker's files. */
struct appender storage_appender(const struct storage *storage, uint32_t worker);

/* The highest of the stores' next versions. */
uint64_t storage_next_version(const struct storage *storage);

/* load.c: reads the manifest, or makes one up, and loads the stores. Changes no file. */
enum status load_all(struct storage *storage, struct error *err);

/* save.c: replaces all files by a snapshot of each store. */
enum status save_all(struct storage *storage, struct error *err);

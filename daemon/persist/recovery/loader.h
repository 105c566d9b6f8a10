/* Recovers one worker's keys from every file that may hold some. Threads: the store's owner. */
#pragma once

#include "daemon/persist/recovery/replay.h"

struct loader {
    struct disk *disk;
    const struct source *sources; /* newest first */
    size_t source_count;
    bool salvage;
    struct replay replay;

    bool damaged;
    uint64_t journal_size; /* what is whole of the open-ended journal */
    uint64_t done_bytes;

    size_t next_source;
    bool in_file;
    struct survey survey;
    struct file_stretch *stretches; /* verified, and not loaded yet */
    size_t stretch_count;
    size_t stretch_capacity;
};

/*
 * Set the first four fields and those that replay asks for, and zero the rest. Call it until
 * it sets *done. It changes no file.
 */
enum status loader_step(struct loader *loader, bool *done, struct error *err);

/* Frees what it holds. Its results stay. */
void loader_close(struct loader *loader);

/* Adds the sizes of the files that it will read. Over all loaders, *of_files counts each once. */
void loader_add_sizes(const struct loader *loader, uint64_t *to_read, uint64_t *of_files);

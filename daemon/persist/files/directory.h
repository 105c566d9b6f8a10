/*
 * storage.dir as a whole. Replacing the manifest is the one step that adds a file to the data or
 * takes one out: a file is synced before it is listed, and removed only after it no longer is.
 *
 * STATUS_STORAGE from any function means that nothing has changed, and that it may be tried again.
 * Threads: only one, except where noted.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "daemon/persist/files/manifest.h"

struct directory {
    struct disk *disk;
    pthread_mutex_t lock;     /* of manifest, once writers run; its id and workers then stay */
    struct manifest manifest; /* as on the disk, but for next_number */

    uint64_t first_version; /* no store was beyond it at started_ns */
    uint64_t started_ns;
    atomic_bool leased; /* the manifest's version_limit covers this run */
};

/* STATUS_NOT_FOUND if there is no manifest, and STATUS_INVALID if it is damaged. */
enum status directory_read(struct directory *directory, struct error *err);

/* Calls visit for each journal and snapshot that is there, listed in the manifest or not. */
enum status directory_list(struct directory *directory,
                           void (*visit)(void *context, struct file_id file), void *context,
                           struct error *err);

enum status directory_commit(struct directory *directory, const struct manifest *manifest,
                             struct error *err);

/* Removes the files that the manifest does not list, such as a crash leaves. */
enum status directory_sweep(struct directory *directory, struct error *err);

/* Gives the manifest and every file a second name, in a new subdirectory. */
enum status directory_set_aside(struct directory *directory, struct file_name *folder,
                                struct error *err);

/* Any thread. */
uint64_t directory_take_number(struct directory *directory);
struct file_header directory_header(const struct directory *directory, struct file_id file,
                                    uint32_t workers);
void directory_remove(struct directory *directory, struct file_id file);
enum status directory_set_files(struct directory *directory, uint32_t worker,
                                const struct worker_files *files, struct error *err);

/* Any thread. Records that versions may be given out for DIRECTORY_LEASE_NS from now. */
#define DIRECTORY_LEASE_NS (UINT64_C(1) << 44)
enum status directory_lease(struct directory *directory, uint64_t now_ns, struct error *err);

/* Puts the file, the offset and the remedy around the cause that err holds. */
enum status directory_damage(const struct disk *disk, const char *name, uint64_t offset,
                             struct error *err);

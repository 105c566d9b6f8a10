#include "daemon/persist/files/directory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/persist/files/reserve.h"

#define NEXT_MANIFEST_NAME MANIFEST_NAME ".new"

enum status directory_damage(const struct disk *disk, const char *name, uint64_t offset,
                             struct error *err)
{
    return FAIL(err, STATUS_INVALID, "%s/%s is damaged at offset %" PRIu64 ": %s", disk->path, name,
                offset, err->text);
}

enum status directory_read(struct directory *directory, struct error *err)
{
    struct disk *disk = directory->disk;
    struct disk_file *file;
    uint8_t data[MANIFEST_MAX_SIZE];
    uint64_t size = 0;
    uint64_t offset;
    int result = disk->open(disk, MANIFEST_NAME, DISK_READ, &file);

    if (result == ENOENT)
        return FAIL(err, STATUS_NOT_FOUND, "%s/%s is missing", disk->path, MANIFEST_NAME);
    if (result == 0) {
        result = disk->size(file, &size);
        size = MIN(size, sizeof data);
        if (result == 0)
            result = disk->read(file, 0, data, size);
        disk->close(file);
    }
    if (result != 0)
        return disk_check(disk, result, "read", MANIFEST_NAME, err);

    enum status status = manifest_parse(bytes_of(data, size), &directory->manifest, &offset, err);
    if (status == STATUS_INVALID)
        return directory_damage(disk, MANIFEST_NAME, offset, err);
    if (status != STATUS_OK)
        error_prefix(err, "%s/%s", disk->path, MANIFEST_NAME);
    return status;
}

struct listing {
    void (*visit)(void *context, struct file_id file);
    void *context;
};

static void visit_name(void *context, const char *name)
{
    const struct listing *listing = context;
    struct file_id file;

    if (file_name_parse(name, &file))
        listing->visit(listing->context, file);
}

enum status directory_list(struct directory *directory,
                           void (*visit)(void *context, struct file_id file), void *context,
                           struct error *err)
{
    struct disk *disk = directory->disk;
    struct listing listing = {visit, context};

    return disk_check(disk, disk->list(disk, visit_name, &listing), "list", "", err);
}

enum status directory_commit(struct directory *directory, const struct manifest *manifest,
                             struct error *err)
{
    struct disk *disk = directory->disk;
    uint8_t data[MANIFEST_MAX_SIZE];
    struct encoder out = {.data = data, .capacity = sizeof data};

    manifest_encode(manifest, &out);
    if (disk_replace(disk, MANIFEST_NAME, NEXT_MANIFEST_NAME, encoded(&out), err) != STATUS_OK)
        return err->status;

    /* Only what changes is stored, since writers read the rest without the lock. */
    if (manifest->workers != directory->manifest.workers)
        directory->manifest.workers = manifest->workers;
    directory->manifest.version_limit = manifest->version_limit;
    memcpy(directory->manifest.files, manifest->files, sizeof manifest->files);
    return disk_check_sync(disk, disk->sync_names(disk), "", err);
}

void directory_remove(struct directory *directory, struct file_id file)
{
    struct disk *disk = directory->disk;
    struct file_name name = file_name_of(file);
    struct error err;
    int result = file.number == 0 ? 0 : disk->remove(disk, name.text);

    /* A file that stays costs only room, and the next start sweeps it. */
    if (result != ENOENT && disk_check(disk, result, "remove", name.text, &err) != STATUS_OK)
        log_warning("%s", err.text);
}

static void remove_if_unlisted(void *context, struct file_id file)
{
    struct directory *directory = context;

    if (!manifest_lists(&directory->manifest, file))
        directory_remove(directory, file);
}

enum status directory_sweep(struct directory *directory, struct error *err)
{
    /* A killed process may have left this manifest's name unsynced, and the last one needs them. */
    struct disk *disk = directory->disk;
    enum status status = disk_check_sync(disk, disk->sync_names(disk), "", err);

    return status != STATUS_OK ? status
                               : directory_list(directory, remove_if_unlisted, directory, err);
}

struct setting_aside {
    struct disk *disk;
    const char *folder;
    int result;
};

static void set_file_aside(void *context, const char *name)
{
    struct setting_aside *aside = context;
    struct file_id file;

    if (aside->result == 0 && (strcmp(name, MANIFEST_NAME) == 0 ||
                               strcmp(name, RESERVE_NAME) == 0 || file_name_parse(name, &file)))
        aside->result = aside->disk->set_aside(aside->disk, name, aside->folder);
}

static void note_folder(void *context, const char *name)
{
    static const char prefix[] = "damaged-";
    uint64_t *last = context;

    if (strncmp(name, prefix, sizeof prefix - 1) == 0)
        *last = MAX(*last, strtoull(name + sizeof prefix - 1, NULL, 10));
}

enum status directory_set_aside(struct directory *directory, struct file_name *folder,
                                struct error *err)
{
    struct disk *disk = directory->disk;
    struct setting_aside aside = {disk, folder->text, 0};
    uint64_t last = 0;
    int result = disk->list(disk, note_folder, &last);

    snprintf(folder->text, sizeof folder->text, "damaged-%" PRIu64, last + 1);
    if (result == 0)
        result = disk->list(disk, set_file_aside, &aside);
    return disk_check(disk, result != 0 ? result : aside.result, "link the originals into",
                      folder->text, err);
}

uint64_t directory_take_number(struct directory *directory)
{
    pthread_mutex_lock(&directory->lock);
    uint64_t number = directory->manifest.next_number++;
    pthread_mutex_unlock(&directory->lock);
    return number;
}

struct file_header directory_header(const struct directory *directory, struct file_id file,
                                    uint32_t workers)
{
    return (struct file_header){file.kind, file.worker, workers,
                                manifest_salt(&directory->manifest, file)};
}

enum status directory_set_files(struct directory *directory, uint32_t worker,
                                const struct worker_files *files, struct error *err)
{
    pthread_mutex_lock(&directory->lock);
    struct manifest next = directory->manifest;
    next.files[worker] = *files;
    enum status status = directory_commit(directory, &next, err);
    pthread_mutex_unlock(&directory->lock);
    return status;
}

enum status directory_lease(struct directory *directory, uint64_t now_ns, struct error *err)
{
    pthread_mutex_lock(&directory->lock);
    struct manifest next = directory->manifest;

    /* A store gives out far less than one version a nanosecond, so time bounds them. */
    uint64_t limit =
        directory->first_version + (now_ns - directory->started_ns) + DIRECTORY_LEASE_NS;
    next.version_limit = MAX(next.version_limit, limit);

    enum status status = directory_commit(directory, &next, err);
    if (status == STATUS_OK)
        atomic_store(&directory->leased, true);
    pthread_mutex_unlock(&directory->lock);
    return status;
}

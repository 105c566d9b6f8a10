/*
 * A saved tier matches only the storage.dir that was saved with it. After a run without the tier,
 * or the restore of a backup, it would bring back values that have been replaced. So its index
 * holds a fingerprint of that directory: of the manifest, and of the files' names and sizes.
 */
#include "daemon/persist/files/manifest.h"
#include "daemon/tier/private.h"

struct reading {
    struct disk *disk;
    uint64_t sum;
    int result;
};

static void add_file(void *context, const char *name)
{
    struct reading *reading = context;
    struct disk *disk = reading->disk;
    bool is_manifest = strcmp(name, MANIFEST_NAME) == 0;
    uint8_t content[MANIFEST_MAX_SIZE];
    struct disk_file *file;
    uint64_t size = 0;

    if (reading->result != 0 || (!is_manifest && !file_name_parse(name, &(struct file_id){0})))
        return;
    reading->result = disk->open(disk, name, DISK_READ, &file);
    if (reading->result != 0)
        return;
    reading->result = disk->size(file, &size);

    size_t wanted = is_manifest ? MIN(size, sizeof content) : 0;
    if (reading->result == 0 && wanted > 0)
        reading->result = disk->read(file, 0, content, wanted);
    if (reading->result == 0)
        reading->sum += is_manifest ? XXH3_64bits(content, wanted)
                                    : XXH3_64bits_withSeed(name, strlen(name), size);
    disk->close(file);
}

enum status fingerprint_of(struct disk *storage, uint64_t *fingerprint, struct error *err)
{
    struct reading reading = {.disk = storage};

    *fingerprint = 0;
    if (!storage)
        return STATUS_OK;

    int result = storage->list(storage, add_file, &reading);
    *fingerprint = reading.sum | 1;
    return disk_check(storage, result != 0 ? result : reading.result, "read", "", err);
}

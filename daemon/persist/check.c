#include "daemon/persist/check.h"

#include <errno.h>

#include "daemon/persist/files/directory.h"
#include "proto/base/text.h"

/* Returns 0 or an errno value. A running kvd replaces the manifest whole, so it is never torn. */
static int read_manifest(const char *directory, uint8_t data[MANIFEST_MAX_SIZE], size_t *size)
{
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/%s", directory, MANIFEST_NAME);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno;
    *size = fread(data, 1, MANIFEST_MAX_SIZE, file);

    int result = ferror(file) ? errno : 0;
    fclose(file);
    return result;
}

enum status persist_check(const struct settings *settings, struct error *err)
{
    const struct disk disk = {.path = ESCAPED(settings->storage_dir)};
    struct manifest manifest;
    uint8_t data[MANIFEST_MAX_SIZE];
    size_t size = 0;
    uint64_t offset;
    int result =
        settings->storage_dir[0] ? read_manifest(settings->storage_dir, data, &size) : ENOENT;

    if (result == ENOENT)
        return STATUS_OK;
    if (result == EACCES)
        return FAIL(err, STATUS_DENIED,
                    "storage.dir %s was not checked, since this user may not read it", disk.path);
    if (result != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot read %s/%s: %s; check storage.dir", disk.path,
                    MANIFEST_NAME, strerror(result));

    enum status status = manifest_parse(bytes_of(data, size), &manifest, &offset, err);
    if (status == STATUS_OK)
        return manifest_check_members(&manifest, &settings->cluster_members, settings->cluster_node,
                                      disk.path, err);
    if (status == STATUS_INVALID) {
        directory_damage(&disk, MANIFEST_NAME, offset, err);
        return FAIL(err, status, "%s; restore a backup, or run kvd --salvage", err->text);
    }
    error_prefix(err, "%s/%s", disk.path, MANIFEST_NAME);
    return status;
}

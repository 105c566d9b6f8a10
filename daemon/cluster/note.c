#include "daemon/cluster/note.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "proto/base/codec.h"

#define MAGIC "kvd note"
#define NEXT_NAME NOTE_NAME ".new"

enum { FORMAT = 1, MOST_OVERHEAD = 128, CHECKSUM_SIZE = 8 };

struct bytes note_encode(const struct note *note)
{
    size_t capacity = MOST_OVERHEAD + note->sealed_map.size;
    struct encoder out = {.data = malloc(capacity), .capacity = capacity};

    if (!out.data)
        return bytes_of(NULL, 0);
    encode_bytes(&out, MAGIC, sizeof MAGIC - 1);
    encode_u32(&out, FORMAT);
    encode_u64(&out, note->cluster_id);
    encode_u8(&out, note->tentative);
    encode_u32(&out, note->starts);
    encode_u32(&out, note->joined);
    encode_u8(&out, (uint8_t)note->standing);
    encode_bytes(&out, note->sealed_map.data, note->sealed_map.size);
    encode_u64(&out, placement_hash(encoded(&out)));
    return encoded(&out);
}

enum status note_decode(struct bytes bytes, struct note *note, struct error *err)
{
    struct bytes checked = bytes_of(bytes.data, bytes.size - MIN(bytes.size, CHECKSUM_SIZE));
    struct decoder in = {.rest = checked};
    char magic[sizeof MAGIC - 1];

    decode_bytes(&in, magic, sizeof magic);
    uint32_t format = decode_u32(&in);
    bool is_note = memcmp(magic, MAGIC, sizeof magic) == 0;

    if (is_note && format > FORMAT)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the file " NOTE_NAME " in storage.dir has format %u; run a newer kvd", format);
    note->cluster_id = decode_u64(&in);
    note->tentative = decode_u8(&in) != 0;
    note->starts = decode_u32(&in);
    note->joined = decode_u32(&in);
    note->standing = decode_u8(&in);
    note->sealed_map = in.rest;
    if (in.failed || !is_note || placement_hash(checked) != load_u64(checked.data + checked.size) ||
        note->standing < COPY_RESTARTED || note->standing > COPY_LOST)
        return FAIL(err, STATUS_INVALID,
                    "the file " NOTE_NAME " in storage.dir is damaged; if the other nodes have "
                    "copies of every slot, empty storage.dir, and this node will copy from them");
    return STATUS_OK;
}

enum status note_load(struct disk *disk, struct bytes *bytes, struct error *err)
{
    struct disk_file *file;
    uint8_t *data = NULL;
    uint64_t size = 0;
    int result = disk->open(disk, NOTE_NAME, DISK_READ, &file);

    *bytes = bytes_of(NULL, 0);
    if (result == ENOENT)
        return STATUS_OK;
    if (result == 0) {
        result = disk->size(file, &size);
        size = MIN(size, SLOT_MAP_MOST_BYTES + 2 * (uint64_t)MOST_OVERHEAD);
        if (result == 0)
            result = (data = calloc(1, size + 1)) ? disk->read(file, 0, data, size) : ENOMEM;
        disk->close(file);
    }
    /* An empty file is a damaged note, and not a missing one. */
    if (result == 0)
        *bytes = bytes_of(data, MAX(size, 1U));
    else
        free(data);
    return disk_check(disk, result, "read", NOTE_NAME, err);
}

enum status note_store(struct disk *disk, struct bytes bytes, struct error *err)
{
    return disk_replace(disk, NOTE_NAME, NEXT_NAME, bytes, err) != STATUS_OK
               ? err->status
               : disk_check_sync(disk, disk->sync_names(disk), "", err);
}

bool note_is_in(const char *directory)
{
    char path[PATH_MAX];
    char magic[sizeof MAGIC - 1];

    snprintf(path, sizeof path, "%s/" NOTE_NAME, directory);
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return false;

    bool found =
        read(fd, magic, sizeof magic) == sizeof magic && memcmp(magic, MAGIC, sizeof magic) == 0;
    close(fd);
    return found;
}

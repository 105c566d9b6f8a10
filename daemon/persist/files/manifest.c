#include "daemon/persist/files/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { CHECKSUM_SIZE = 8, MEMBERS_TEXT_SIZE = 120 };

void manifest_encode(const struct manifest *manifest, struct encoder *out)
{
    uint8_t header[FILE_HEADER_SIZE];

    file_header_encode(header,
                       &(struct file_header){FILE_MANIFEST, 0, manifest->workers, manifest->id});
    encode_bytes(out, header, sizeof header);
    encode_u64(out, manifest->next_number);
    encode_u64(out, manifest->version_limit);
    encode_text(out, manifest->node);
    encode_u32(out, manifest->members.count);
    for (uint32_t i = 0; i < manifest->members.count; i++)
        encode_text(out, manifest->members.names[i]);
    for (uint32_t i = 0; i < manifest->workers; i++) {
        const struct worker_files *files = &manifest->files[i];

        encode_u64(out, files->snapshot);
        encode_u64(out, files->snapshot_size);
        encode_u64(out, files->closed);
        encode_u64(out, files->closed_size);
        encode_u64(out, files->journal);
    }
    encode_u64(out, format_checksum(out->data, out->size));
}

static bool decode_body(struct decoder *in, struct manifest *manifest)
{
    struct error ignored;

    manifest->next_number = decode_u64(in);
    manifest->version_limit = decode_u64(in);
    decode_text(in, manifest->node, sizeof manifest->node);
    for (uint32_t left = decode_u32(in); left > 0; left--) {
        char name[WIRE_NAME_SIZE];

        decode_text(in, name, sizeof name);
        if (in->failed || members_add(&manifest->members, name, &ignored) != STATUS_OK)
            return false;
    }
    for (uint32_t i = 0; i < manifest->workers; i++) {
        struct worker_files *files = &manifest->files[i];

        files->snapshot = decode_u64(in);
        files->snapshot_size = decode_u64(in);
        files->closed = decode_u64(in);
        files->closed_size = decode_u64(in);
        files->journal = decode_u64(in);
    }
    return !in->failed && in->rest.size == 0 &&
           members_find(&manifest->members, manifest->node) >= 0;
}

enum status manifest_parse(struct bytes in, struct manifest *manifest, uint64_t *offset,
                           struct error *err)
{
    struct file_header header;

    *offset = in.size;
    if (in.size < FILE_HEADER_SIZE)
        return FAIL(err, STATUS_INVALID, "it is cut short");
    *offset = 0;
    enum status status = file_header_parse(in.data, &header, err);
    if (status != STATUS_OK)
        return status;

    *offset = FILE_HEADER_SIZE;
    *manifest = (struct manifest){.id = header.salt, .workers = header.workers};
    size_t size = in.size - CHECKSUM_SIZE;
    if (header.kind != FILE_MANIFEST || size < FILE_HEADER_SIZE ||
        load_u64(in.data + size) != format_checksum(in.data, size))
        return FAIL(err, STATUS_INVALID, "its list of files does not verify");

    struct decoder body = {.rest = bytes_of(in.data + FILE_HEADER_SIZE, size - FILE_HEADER_SIZE)};
    if (!decode_body(&body, manifest))
        return FAIL(err, STATUS_INVALID, "its list of files is malformed");
    return STATUS_OK;
}

/* A node that is alone owns every key, so it may change its name, as a host or container does. */
enum status manifest_check_members(const struct manifest *manifest, const struct members *members,
                                   const char *node, const char *path, struct error *err)
{
    char stored[MEMBERS_TEXT_SIZE];
    char given[MEMBERS_TEXT_SIZE];

    if ((manifest->members.count == 1 && members->count == 1) ||
        (members_equal(&manifest->members, members) && strcmp(manifest->node, node) == 0))
        return STATUS_OK;
    return FAIL(err, STATUS_WRONG_OWNER,
                "%s holds the keys of node %s of the members %s, but the settings say node %s of "
                "%s; put cluster.node and cluster.members back, and to change them use kvctl dump, "
                "empty directories and kvctl load",
                path, manifest->node, members_format(stored, sizeof stored, &manifest->members),
                node, members_format(given, sizeof given, members));
}

struct file_name file_name_of(struct file_id file)
{
    struct file_name name;

    snprintf(name.text, sizeof name.text, "%s-%03" PRIu32 "-%08" PRIu64,
             file.kind == FILE_JOURNAL ? "journal" : "snapshot", file.worker, file.number);
    return name;
}

bool file_name_parse(const char *name, struct file_id *file)
{
    const char *dash = strchr(name, '-');
    char *end;

    if (!dash)
        return false;
    file->kind = name[0] == 'j' ? FILE_JOURNAL : FILE_SNAPSHOT;
    file->worker = (uint32_t)strtoul(dash + 1, &end, 10);
    if (*end != '-')
        return false;
    file->number = strtoull(end + 1, NULL, 10);
    return file->number > 0 && strcmp(name, file_name_of(*file).text) == 0;
}

uint64_t manifest_salt(const struct manifest *manifest, struct file_id file)
{
    uint8_t parts[24];

    store_u64(parts, manifest->id);
    store_u32(parts + 8, file.kind);
    store_u32(parts + 12, file.worker);
    store_u64(parts + 16, file.number);
    return format_checksum(parts, sizeof parts);
}

bool manifest_lists(const struct manifest *manifest, struct file_id file)
{
    if (file.worker >= manifest->workers)
        return false;

    const struct worker_files *files = &manifest->files[file.worker];
    if (file.kind == FILE_SNAPSHOT)
        return file.number == files->snapshot;
    return file.number == files->closed || file.number == files->journal;
}

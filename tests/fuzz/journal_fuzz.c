/*
 * A data directory, through the real recovery. Its checksums hold unless the input says otherwise.
 * It loads the same twice, or is refused untouched; and what a salvage keeps, loads.
 */
#include <stdlib.h>

#include "daemon/persist/files/manifest.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/storage_rig.h"

enum { SNAPSHOT, CLOSED, JOURNAL, FILES };

/* A part's tag is one of these times FILES, plus its file. */
enum { ADD_RECORD, ADD_PADDED_RECORD, ADD_BYTES, EDIT_MANIFEST, ACTIONS };

enum { FILE_SIZE = 256 << 10 };

static struct file {
    struct file_id id;
    size_t size;
    uint8_t bytes[FILE_SIZE];
} files[FILES];

static struct manifest manifest;

static void start_files(const struct members *members)
{
    manifest = (struct manifest){.id = 7,
                                 .next_number = FILES + 1,
                                 .version_limit = 1000,
                                 .node = "alone",
                                 .members = *members,
                                 .workers = 1};
    for (uint64_t i = 0; i < FILES; i++) {
        struct file *file = &files[i];

        file->id = (struct file_id){i == SNAPSHOT ? FILE_SNAPSHOT : FILE_JOURNAL, 0, i + 1};
        file->size = FILE_HEADER_SIZE;
        file_header_encode(file->bytes, &(struct file_header){file->id.kind, 0, 1,
                                                              manifest_salt(&manifest, file->id)});
    }
}

static void add(struct file *file, int action, struct bytes bytes)
{
    uint8_t *at = file->bytes + file->size;
    bool is_record = action != ADD_BYTES && bytes.size >= CHANGE_HEAD_SIZE;
    size_t size = is_record && action == ADD_PADDED_RECORD ? change_size(bytes.data) : bytes.size;

    if (size > FILE_SIZE - file->size)
        return;
    memset(at, 'x', size);
    copy_small(at, bytes.data, MIN(size, bytes.size));
    if (is_record)
        record_seal(at, size, manifest_salt(&manifest, file->id), file->size);
    file->size += size;
}

/* The edit is added to the manifest's fields, before its checksum is made. */
static void write_files(struct virtual_disk *disk, struct bytes edit)
{
    static uint8_t bytes[MANIFEST_MAX_SIZE];
    struct encoder out = {.data = bytes, .capacity = sizeof bytes};

    manifest.files[0] = (struct worker_files){SNAPSHOT + 1, files[SNAPSHOT].size, CLOSED + 1,
                                              files[CLOSED].size, JOURNAL + 1};
    manifest_encode(&manifest, &out);
    size_t checked = out.size - sizeof(uint64_t);
    for (size_t i = 0; i < MIN(edit.size, checked - FILE_HEADER_SIZE); i++)
        bytes[FILE_HEADER_SIZE + i] += edit.data[i];
    store_u64(bytes + checked, format_checksum(bytes, checked));
    virtual_disk_put(disk, MANIFEST_NAME, bytes, out.size);
    for (int i = 0; i < FILES; i++)
        virtual_disk_put(disk, file_name_of(files[i].id).text, files[i].bytes, files[i].size);
}

/* For an open rig, which it closes. */
static uint64_t count_keys(struct rig *rig)
{
    uint64_t keys = 0;

    for (uint32_t i = 0; i < rig->config.worker_count; i++) {
        struct store_stats stats;

        store_read_stats(rig->workers[i].store, &stats);
        keys += stats.keys;
    }
    CHECK(storage_rig_stop(rig) == STATUS_OK);
    return keys;
}

static enum status open_as(struct rig *rig, enum storage_mode mode, uint32_t workers)
{
    rig->config.mode = mode;
    rig->config.worker_count = workers;
    enum status status = storage_rig_open(rig);
    if (status != STATUS_OK)
        fuzz_check_error(status, &rig->err);
    return status;
}

static void recover(struct rig *rig, uint32_t workers)
{
    uint64_t changes = rig->disk->changes;

    if (open_as(rig, STORAGE_ALWAYS, workers) != STATUS_OK) {
        CHECK(rig->disk->changes == changes);
        if (open_as(rig, STORAGE_SALVAGE, workers) != STATUS_OK)
            return;
        CHECK(open_as(rig, STORAGE_ALWAYS, workers) == STATUS_OK);
    }
    uint64_t keys = count_keys(rig);
    CHECK(open_as(rig, STORAGE_ALWAYS, 1) == STATUS_OK);
    CHECK(count_keys(rig) == keys);
}

void fuzz_one(struct bytes input)
{
    struct rig *rig = storage_rig_create(1, 1);
    struct bytes edit = {0};
    uint32_t workers = 1 + input.size % 2;

    fuzz_use_small_pages();
    rig->config.memory = 8 << 20;
    start_files(&rig->members);
    for (struct part part; fuzz_next_part(&input, &part);) {
        int action = part.tag / FILES % ACTIONS;

        if (action == EDIT_MANIFEST)
            edit = part.bytes;
        else
            add(&files[part.tag % FILES], action, part.bytes);
    }
    write_files(rig->disk, edit);
    recover(rig, workers);
    storage_rig_destroy(rig);
}

static void seed_record(int file, enum change_kind kind, const char *key, struct item item)
{
    uint8_t record[CHANGE_MAX_SIZE] = {0};

    seed_part((uint8_t)file,
              bytes_of(record, change_encode(record, kind, bytes_of_text(key), &item)));
}

static void seed_bare(int file, enum change_kind kind, size_t value_size)
{
    uint8_t head[CHANGE_HEAD_SIZE] = {0};

    change_set_head(head, kind, 0, value_size);
    seed_part((uint8_t)(ADD_PADDED_RECORD * FILES + file), bytes_of(head, sizeof head));
}

void fuzz_make_seeds(void)
{
    static const uint8_t edit[8] = {1};
    const struct item small = {.value = (const uint8_t *)"value", .size = 5, .version = 1};

    for (int file = 0; file < FILES; file++) {
        seed_record(file, CHANGE_PUT, "small", small);
        seed_record(file, CHANGE_LARGE, "large",
                    (struct item){.size = CHANGE_PART_SIZE + 9, .version = 2, .flags = 3});
        seed_bare(file, CHANGE_PART, CHANGE_PART_SIZE);
        seed_bare(file, CHANGE_PART, 9);
        seed_record(JOURNAL, CHANGE_TOUCH, "small",
                    (struct item){.expires_at_ms = UINT64_C(1900000000000), .marks = 1});
        seed_record(JOURNAL, CHANGE_DELETE, "large", (struct item){0});
        seed_end();
    }
    seed_record(JOURNAL, CHANGE_PUT, "small", small);
    seed_part(ADD_BYTES * FILES + JOURNAL, bytes_of_text("some damage"));
    seed_bare(JOURNAL, CHANGE_SYNCED, RECORD_SYNCED_SIZE - CHANGE_HEAD_SIZE);
    seed_part(EDIT_MANIFEST * FILES, bytes_of(edit, sizeof edit));
    seed_end();
}

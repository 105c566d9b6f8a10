/* The manifest as bytes: which files hold the data, and whose data it is. No I/O. */
#pragma once

#include "daemon/persist/files/disk.h"
#include "daemon/persist/files/format.h"
#include "proto/base/codec.h"
#include "proto/placement/placement.h"

#define MANIFEST_NAME "manifest"

enum { MANIFEST_MAX_SIZE = 16 << 10 };

/* One worker's files, oldest first, by their numbers. 0 means that there is none. */
struct worker_files {
    uint64_t snapshot;
    uint64_t snapshot_size;
    uint64_t closed; /* a journal that waits for its compaction */
    uint64_t closed_size;
    uint64_t journal;
};

struct manifest {
    uint64_t id; /* random, and the root of each file's salt */
    uint64_t next_number;
    uint64_t version_limit; /* no version at or above it has been given out */
    char node[WIRE_NAME_SIZE];
    struct members members;
    uint32_t workers;
    struct worker_files files[WIRE_MAX_WORKERS];
};

/* out must hold MANIFEST_MAX_SIZE bytes. */
void manifest_encode(const struct manifest *manifest, struct encoder *out);

/* Takes any bytes. STATUS_INVALID for damage, which lies at or after *offset. */
enum status manifest_parse(struct bytes in, struct manifest *manifest, uint64_t *offset,
                           struct error *err);

/* Fails unless that node of those members may use the data. path names the directory, escaped. */
enum status manifest_check_members(const struct manifest *manifest, const struct members *members,
                                   const char *node, const char *path, struct error *err);

/* A journal or a snapshot. Of two that hold the same key, the higher number is the newer. */
struct file_id {
    enum file_kind kind;
    uint32_t worker;
    uint64_t number;
};

struct file_name {
    char text[DISK_NAME_SIZE];
};

struct file_name file_name_of(struct file_id file);

/* False for a name that kvd does not make. */
bool file_name_parse(const char *name, struct file_id *file);

uint64_t manifest_salt(const struct manifest *manifest, struct file_id file);
bool manifest_lists(const struct manifest *manifest, struct file_id file);

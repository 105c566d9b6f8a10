/*
 * A directory in memory that can lose power, fill up and fail. What was not synced, a power loss
 * keeps or drops at random: each sector, each file's length, and each change of a name.
 *
 * Threads: one.
 */
#pragma once

#include "daemon/persist/files/disk.h"

enum { VIRTUAL_DISK_MAX_FILES = 256 };

struct virtual_inode;

struct virtual_name {
    char text[2 * DISK_NAME_SIZE]; /* "FOLDER/NAME" for a file that was set aside */
    struct virtual_inode *inode;
};

struct virtual_names {
    struct virtual_name items[VIRTUAL_DISK_MAX_FILES];
    size_t count;
};

/* Either name may be "". */
struct virtual_rename {
    struct virtual_name from;
    struct virtual_name to;
};

struct virtual_disk {
    struct disk disk;

    /* For tests to set. */
    uint64_t capacity;
    bool reserves;       /* false: allocate() does nothing, as on a copy-on-write file system */
    bool forgets_syncs;  /* a planted fault */
    uint64_t fail_after; /* this many calls from now fails with fail_errno; 0 for none */
    int fail_errno;
    bool keeps_failing; /* and so does every call after it, as if the process had died there */
    int sync_errno;     /* what the next sync of a file fails with, or 0 */
    int open_errno;     /* what every open fails with, or 0 */

    /* For tests to read. */
    uint64_t changes; /* calls that changed something */
    uint64_t peak_bytes;
    uint32_t open_files;
    bool failing;

    uint64_t random;
    struct virtual_names names;
    struct virtual_names synced_names;
    struct virtual_rename unsynced[VIRTUAL_DISK_MAX_FILES];
    size_t unsynced_count;
};

struct virtual_disk *virtual_disk_create(uint64_t seed);
void virtual_disk_destroy(struct virtual_disk *disk);

/* A new disk with the same files, all synced. */
struct virtual_disk *virtual_disk_copy(const struct virtual_disk *disk);

/* No file may be open. */
void virtual_disk_lose_power(struct virtual_disk *disk);

/* What the files take, with the room that they have set aside. */
uint64_t virtual_disk_used(const struct virtual_disk *disk);

/* A file's bytes, to read or to damage in place; NULL if there is no such file. */
uint8_t *virtual_disk_bytes(struct virtual_disk *disk, const char *name, size_t *size);

/* Makes or replaces a file, synced. */
void virtual_disk_put(struct virtual_disk *disk, const char *name, const void *data, size_t size);

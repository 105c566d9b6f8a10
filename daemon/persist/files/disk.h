/*
 * One directory of files: all the I/O that persistence and the disk tier do. disk_open() gives the
 * real one, and tests bring their own.
 *
 * Each function returns 0 or an errno value. Threads: any, but one at a time for each file, except
 * in transfer().
 */
#pragma once

#include <sys/uio.h>

#include "proto/base/bytes.h"
#include "proto/base/error.h"

/* A write skips the page cache where its bytes in memory and in the file are aligned alike. */
enum { DISK_ALIGNMENT = 4096, DISK_SECTOR = 512, DISK_NAME_SIZE = 48 };

enum disk_mode { DISK_READ, DISK_UPDATE, DISK_CREATE /* empty, over any file of that name */ };

enum disk_direction { FROM_DISK, TO_DISK };

struct disk_file;

struct disk {
    const char *path; /* for messages, already escaped */

    int (*open)(struct disk *disk, const char *name, enum disk_mode mode, struct disk_file **file);
    void (*close)(struct disk_file *file);
    int (*size)(struct disk_file *file, uint64_t *size);
    /* All of the bytes, or an error. A write that failed may have done its first part. */
    int (*read)(struct disk_file *file, uint64_t offset, void *data, size_t size);
    int (*write)(struct disk_file *file, uint64_t offset, const void *data, size_t size);
    /* Sets room aside, where the file system can, and leaves the file's size as it is. */
    int (*allocate)(struct disk_file *file, uint64_t offset, uint64_t size);
    /* What the file takes on the disk, with the room that is set aside. */
    int (*footprint)(struct disk_file *file, uint64_t *size);
    /* Also gives back the room set aside beyond the new size. */
    int (*truncate)(struct disk_file *file, uint64_t size);
    int (*sync)(struct disk_file *file);

    int (*list)(struct disk *disk, void (*visit)(void *context, const char *name), void *context);
    int (*rename)(struct disk *disk, const char *from, const char *to);
    int (*remove)(struct disk *disk, const char *name);
    /* Gives a file a second name in a subdirectory, which is made if need be, and syncs both. */
    int (*set_aside)(struct disk *disk, const char *name, const char *folder);
    int (*sync_names)(struct disk *disk);
    int (*free_bytes)(struct disk *disk, uint64_t *size);

    /*
     * As read() or write(), past the page cache where the file system allows it. The offset and
     * each part's address and size are multiples of DISK_ALIGNMENT. It may change the parts.
     */
    int (*transfer)(struct disk_file *file, enum disk_direction direction, uint64_t offset,
                    struct iovec *parts, int count);
};

/* Makes the directory if need be, and locks it until disk_close(). Messages name `setting`. */
enum status disk_open(const char *setting, const char *path, struct disk **disk, struct error *err);
void disk_close(struct disk *disk);

/* Whether a result means that something ran out for now: room, descriptors or memory. */
bool disk_may_retry(int result);

/* Turns a result into STATUS_STORAGE if the call may be tried again, and else STATUS_SYSTEM. */
enum status disk_check(const struct disk *disk, int result, const char *verb, const char *name,
                       struct error *err);

/* For a sync, which may never be tried again: the kernel may have dropped the pages. */
enum status disk_check_sync(const struct disk *disk, int result, const char *name,
                            struct error *err);

/*
 * Replaces a small file in one step, by way of next_name, once the names of all other files are
 * durable. The caller then syncs the names. After a failure the file is as it was.
 */
enum status disk_replace(struct disk *disk, const char *name, const char *next_name,
                         struct bytes data, struct error *err);

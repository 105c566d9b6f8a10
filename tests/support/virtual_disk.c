#include "tests/support/virtual_disk.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

struct image {
    uint8_t *data;
    size_t size;
    size_t capacity;
};

struct virtual_inode {
    struct image now;
    struct image synced;
    size_t clean; /* the two are the same below this */
    uint64_t reserved;
    uint32_t references;
};

struct disk_file {
    struct virtual_disk *disk;
    struct virtual_inode *inode;
};

static struct virtual_disk *virtual_of(struct disk *disk)
{
    return CONTAINER_OF(disk, struct virtual_disk, disk);
}

static uint64_t below(struct virtual_disk *disk, uint64_t limit)
{
    disk->random = disk->random * UINT64_C(6364136223846793005) + 1442695040888963407U;
    return (disk->random >> 24) % limit;
}

static void resize(struct image *image, size_t size)
{
    if (size >= image->capacity) {
        image->capacity = 2 * size + 1;
        image->data = realloc(image->data, image->capacity);
        assert(image->data);
    }
    if (size > image->size)
        memset(image->data + image->size, 0, size - image->size);
    image->size = size;
}

static struct virtual_inode *hold(struct virtual_inode *inode)
{
    inode->references++;
    return inode;
}

static void release(struct virtual_inode *inode)
{
    if (--inode->references > 0)
        return;
    free(inode->now.data);
    free(inode->synced.data);
    free(inode);
}

static void sync_inode(struct virtual_inode *inode)
{
    resize(&inode->synced, inode->now.size);
    memcpy(inode->synced.data + inode->clean, inode->now.data + inode->clean,
           inode->now.size - inode->clean);
    inode->clean = inode->now.size;
}

static struct virtual_inode *find(const struct virtual_names *names, const char *name)
{
    for (size_t i = 0; i < names->count; i++)
        if (strcmp(names->items[i].text, name) == 0)
            return names->items[i].inode;
    return NULL;
}

static void unlink_name(struct virtual_names *names, const char *name)
{
    for (size_t i = 0; i < names->count; i++) {
        if (strcmp(names->items[i].text, name) == 0) {
            struct virtual_inode *inode = names->items[i].inode;

            names->items[i] = names->items[--names->count];
            release(inode);
            return;
        }
    }
}

static void apply(struct virtual_names *names, const struct virtual_rename *change)
{
    unlink_name(names, change->from.text);
    if (change->to.text[0] == '\0')
        return;
    unlink_name(names, change->to.text);
    assert(names->count < VIRTUAL_DISK_MAX_FILES);
    names->items[names->count++] = change->to;
    hold(change->to.inode);
}

static void settle_names(struct virtual_disk *disk, bool at_random)
{
    for (size_t i = 0; i < disk->unsynced_count; i++) {
        if (!at_random || below(disk, 2))
            apply(&disk->synced_names, &disk->unsynced[i]);
        release(disk->unsynced[i].to.inode);
    }
    disk->unsynced_count = 0;
}

static void change_name(struct virtual_disk *disk, const char *from, const char *to,
                        struct virtual_inode *inode)
{
    /* A file system also commits by itself, once its own journal is full. */
    if (disk->unsynced_count == VIRTUAL_DISK_MAX_FILES)
        settle_names(disk, false);

    struct virtual_rename *change = &disk->unsynced[disk->unsynced_count++];

    snprintf(change->from.text, sizeof change->from.text, "%s", from);
    snprintf(change->to.text, sizeof change->to.text, "%s", to);
    change->to.inode = hold(inode);
    apply(&disk->names, change);
    disk->changes++;
}

static void clear(struct virtual_names *names)
{
    while (names->count > 0)
        release(names->items[--names->count].inode);
}

static uint64_t footprint(const struct virtual_inode *inode)
{
    return MAX(inode->now.size, inode->reserved);
}

uint64_t virtual_disk_used(const struct virtual_disk *disk)
{
    uint64_t used = 0;

    for (size_t i = 0; i < disk->names.count; i++)
        if (!strchr(disk->names.items[i].text, '/'))
            used += footprint(disk->names.items[i].inode);
    return used;
}

static uint64_t room(const struct virtual_disk *disk)
{
    return disk->capacity - MIN(disk->capacity, virtual_disk_used(disk));
}

static void note_growth(struct virtual_disk *disk)
{
    disk->changes++;
    disk->peak_bytes = MAX(disk->peak_bytes, virtual_disk_used(disk));
}

static bool fails(struct virtual_disk *disk)
{
    if (disk->fail_after == 0 || --disk->fail_after > 0)
        return disk->failing;
    disk->failing = disk->keeps_failing;
    return true;
}

static struct virtual_inode *create(struct virtual_disk *disk, const char *name)
{
    struct virtual_inode *inode = calloc(1, sizeof *inode);

    assert(inode);
    resize(&inode->now, 0);
    resize(&inode->synced, 0);
    change_name(disk, "", name, inode);
    return inode;
}

static int open_file(struct disk *base, const char *name, enum disk_mode mode,
                     struct disk_file **file)
{
    struct virtual_disk *disk = virtual_of(base);

    if (fails(disk))
        return disk->fail_errno;
    if (disk->open_errno != 0)
        return disk->open_errno;

    struct virtual_inode *inode =
        mode == DISK_CREATE ? create(disk, name) : find(&disk->names, name);
    if (!inode)
        return ENOENT;
    *file = malloc(sizeof **file);
    assert(*file);
    **file = (struct disk_file){disk, hold(inode)};
    disk->open_files++;
    return 0;
}

static void close_file(struct disk_file *file)
{
    file->disk->open_files--;
    release(file->inode);
    free(file);
}

static int file_size(struct disk_file *file, uint64_t *size)
{
    *size = file->inode->now.size;
    return fails(file->disk) ? file->disk->fail_errno : 0;
}

static int read_file(struct disk_file *file, uint64_t offset, void *data, size_t size)
{
    if (fails(file->disk))
        return file->disk->fail_errno;
    if (offset + size > file->inode->now.size)
        return EIO;
    memcpy(data, file->inode->now.data + offset, size);
    return 0;
}

static int write_file(struct disk_file *file, uint64_t offset, const void *data, size_t size)
{
    struct virtual_disk *disk = file->disk;
    struct virtual_inode *inode = file->inode;
    bool was_failing = disk->failing;
    uint64_t end = offset + size;
    int result = 0;

    /* A write that fails gets as far as some sector. */
    if (fails(disk)) {
        result = disk->fail_errno;
        end = was_failing ? 0 : offset + below(disk, size + 1);
    } else if (end > footprint(inode) && end - footprint(inode) > room(disk)) {
        result = ENOSPC;
        end = footprint(inode) + room(disk);
    }
    if (result != 0)
        end -= end % DISK_SECTOR;
    if (end > offset) {
        inode->clean = MIN(inode->clean, offset);
        resize(&inode->now, MAX(inode->now.size, end));
        memcpy(inode->now.data + offset, data, end - offset);
        note_growth(disk);
    }
    return result;
}

static int transfer(struct disk_file *file, enum disk_direction direction, uint64_t offset,
                    struct iovec *parts, int count)
{
    int result = 0;

    for (const struct iovec *part = parts; part < parts + count && result == 0; part++) {
        assert((offset | (uintptr_t)part->iov_base | part->iov_len) % DISK_ALIGNMENT == 0);
        result = direction == TO_DISK ? write_file(file, offset, part->iov_base, part->iov_len)
                                      : read_file(file, offset, part->iov_base, part->iov_len);
        offset += part->iov_len;
    }
    return result;
}

static int allocate(struct disk_file *file, uint64_t offset, uint64_t size)
{
    uint64_t end = offset + size;

    if (fails(file->disk))
        return file->disk->fail_errno;
    if (!file->disk->reserves || end <= footprint(file->inode))
        return 0;
    if (end - footprint(file->inode) > room(file->disk))
        return ENOSPC;
    file->inode->reserved = end;
    note_growth(file->disk);
    return 0;
}

static int file_footprint(struct disk_file *file, uint64_t *size)
{
    *size = footprint(file->inode);
    return fails(file->disk) ? file->disk->fail_errno : 0;
}

static int truncate_file(struct disk_file *file, uint64_t size)
{
    if (fails(file->disk))
        return file->disk->fail_errno;
    resize(&file->inode->now, size);
    file->inode->clean = MIN(file->inode->clean, size);
    file->inode->reserved = 0;
    file->disk->changes++;
    return 0;
}

static int sync_file(struct disk_file *file)
{
    struct virtual_disk *disk = file->disk;
    int result = fails(disk) ? disk->fail_errno : disk->sync_errno;

    disk->sync_errno = 0;
    if (result == 0 && !disk->forgets_syncs)
        sync_inode(file->inode);
    return result;
}

static int list(struct disk *base, void (*visit)(void *context, const char *name), void *context)
{
    struct virtual_disk *disk = virtual_of(base);
    struct virtual_names names = disk->names; /* the visitor may change them */

    if (fails(disk))
        return disk->fail_errno;
    for (size_t i = 0; i < names.count; i++) {
        *strchrnul(names.items[i].text, '/') = '\0';
        visit(context, names.items[i].text);
    }
    return 0;
}

static int move(struct virtual_disk *disk, const char *name, const char *from, const char *to)
{
    struct virtual_inode *inode = find(&disk->names, name);

    if (fails(disk))
        return disk->fail_errno;
    if (!inode)
        return ENOENT;
    change_name(disk, from, to, inode);
    return 0;
}

static int rename_file(struct disk *disk, const char *from, const char *to)
{
    return move(virtual_of(disk), from, from, to);
}

static int remove_file(struct disk *disk, const char *name)
{
    return move(virtual_of(disk), name, name, "");
}

static int sync_names(struct disk *base)
{
    struct virtual_disk *disk = virtual_of(base);

    if (fails(disk))
        return disk->fail_errno;
    settle_names(disk, false);
    return 0;
}

static int set_aside(struct disk *disk, const char *name, const char *folder)
{
    struct virtual_name path;

    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    int result = move(virtual_of(disk), name, "", path.text);
    return result != 0 ? result : sync_names(disk);
}

static int free_bytes(struct disk *base, uint64_t *size)
{
    struct virtual_disk *disk = virtual_of(base);

    *size = room(disk);
    return fails(disk) ? disk->fail_errno : 0;
}

struct virtual_disk *virtual_disk_create(uint64_t seed)
{
    struct virtual_disk *disk = calloc(1, sizeof *disk);

    assert(disk);
    disk->disk = (struct disk){"data",     open_file,   close_file,     file_size,     read_file,
                               write_file, allocate,    file_footprint, truncate_file, sync_file,
                               list,       rename_file, remove_file,    set_aside,     sync_names,
                               free_bytes, transfer};
    disk->capacity = UINT64_C(1) << 40;
    disk->reserves = true;
    disk->fail_errno = EIO;
    disk->random = seed;
    return disk;
}

void virtual_disk_destroy(struct virtual_disk *disk)
{
    assert(disk->open_files == 0);
    settle_names(disk, false);
    clear(&disk->names);
    clear(&disk->synced_names);
    free(disk);
}

void virtual_disk_put(struct virtual_disk *disk, const char *name, const void *data, size_t size)
{
    struct image image = {0};

    resize(&image, size);
    memcpy(image.data, data, size);

    struct virtual_inode *inode = create(disk, name);
    free(inode->now.data);
    inode->now = image;
    sync_inode(inode);
    settle_names(disk, false);
}

struct virtual_disk *virtual_disk_copy(const struct virtual_disk *disk)
{
    struct virtual_disk *copy = virtual_disk_create(disk->random);

    for (size_t i = 0; i < disk->names.count; i++) {
        const struct virtual_name *name = &disk->names.items[i];

        virtual_disk_put(copy, name->text, name->inode->now.data, name->inode->now.size);
    }
    copy->changes = 0;
    return copy;
}

uint8_t *virtual_disk_bytes(struct virtual_disk *disk, const char *name, size_t *size)
{
    struct virtual_inode *inode = find(&disk->names, name);

    *size = inode ? inode->now.size : 0;
    return inode ? inode->now.data : NULL;
}

static void tear(struct virtual_disk *disk, struct virtual_inode *inode)
{
    size_t least = MIN(inode->now.size, inode->synced.size);
    size_t most = MAX(inode->now.size, inode->synced.size);
    size_t sizes[] = {least, most, least + below(disk, most - least + 1)};
    size_t size = sizes[below(disk, COUNT_OF(sizes))];
    uint64_t lost_of_eight = below(disk, 9);

    resize(&inode->now, size);
    resize(&inode->synced, size);
    for (size_t at = inode->clean - inode->clean % DISK_SECTOR; at < size; at += DISK_SECTOR)
        if (below(disk, 8) < lost_of_eight)
            memcpy(inode->now.data + at, inode->synced.data + at, MIN(size - at, DISK_SECTOR));
    sync_inode(inode);
}

void virtual_disk_lose_power(struct virtual_disk *disk)
{
    assert(disk->open_files == 0);
    settle_names(disk, true);
    clear(&disk->names);
    disk->names = disk->synced_names;
    for (size_t i = 0; i < disk->names.count; i++)
        tear(disk, hold(disk->names.items[i].inode));
}

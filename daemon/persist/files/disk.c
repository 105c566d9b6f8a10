#include "daemon/persist/files/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "proto/base/text.h"

enum { LEAST_DIRECT_WRITE = 128 << 10, PATH_TEXT_SIZE = 256 };

struct real_disk {
    struct disk disk;
    int fd;
    char path[PATH_TEXT_SIZE];
    atomic_bool lacks_direct; /* a transfer has found that out */
};

struct disk_file {
    struct real_disk *disk;
    int fd;
    int direct_fd; /* the same file with O_DIRECT, or -1 */
};

static int directory_fd(struct disk *disk)
{
    return CONTAINER_OF(disk, struct real_disk, disk)->fd;
}

static int result_of(int returned)
{
    return returned < 0 ? errno : 0;
}

/* What root makes, as in a salvage under sudo, must stay usable by the directory's owner. */
static void inherit_owner(struct disk *disk, int fd)
{
    struct stat about;

    if (geteuid() == 0 && fstat(directory_fd(disk), &about) == 0 && about.st_uid != 0)
        (void)!fchown(fd, about.st_uid, about.st_gid);
}

static int open_file(struct disk *disk, const char *name, enum disk_mode mode,
                     struct disk_file **opened)
{
    static const int flags[] = {
        [DISK_READ] = O_RDONLY, [DISK_UPDATE] = O_RDWR, [DISK_CREATE] = O_RDWR | O_CREAT | O_EXCL};

    /* Never empty a file in place: a backup may hold another name for it. */
    if (mode == DISK_CREATE && unlinkat(directory_fd(disk), name, 0) < 0 && errno != ENOENT)
        return errno;

    int fd = openat(directory_fd(disk), name, flags[mode] | O_CLOEXEC, 0600);
    if (fd < 0)
        return errno;
    struct disk_file *file = malloc(sizeof *file);
    if (!file) {
        close(fd);
        return ENOMEM;
    }
    *file = (struct disk_file){
        .disk = CONTAINER_OF(disk, struct real_disk, disk), .fd = fd, .direct_fd = -1};
    if (mode == DISK_CREATE)
        inherit_owner(disk, fd);
    if (mode == DISK_READ)
        posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    else
        file->direct_fd = openat(directory_fd(disk), name, O_RDWR | O_DIRECT | O_CLOEXEC);
    *opened = file;
    return 0;
}

static void close_file(struct disk_file *file)
{
    if (file->direct_fd >= 0)
        close(file->direct_fd);
    close(file->fd);
    free(file);
}

static int file_size(struct disk_file *file, uint64_t *size)
{
    struct stat about;

    if (fstat(file->fd, &about) < 0)
        return errno;
    *size = (uint64_t)about.st_size;
    return 0;
}

static int read_file(struct disk_file *file, uint64_t offset, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t n = pread(file->fd, (uint8_t *)data + done, size - done, (off_t)(offset + done));

        if (n > 0)
            done += (size_t)n;
        else if (n == 0 || errno != EINTR)
            return n == 0 ? EIO : errno;
    }
    return 0;
}

static int write_all(int fd, uint64_t offset, const uint8_t *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t n = pwrite(fd, data + done, size - done, (off_t)(offset + done));

        if (n > 0)
            done += (size_t)n;
        else if (n == 0 || errno != EINTR)
            return n == 0 ? EIO : errno;
    }
    return 0;
}

/* The page cache would cost a copy and an allocation for each page, on the workers' CPUs. */
static int write_file(struct disk_file *file, uint64_t offset, const void *data, size_t size)
{
    const uint8_t *bytes = data;

    if (file->direct_fd < 0 || size < LEAST_DIRECT_WRITE ||
        ((uintptr_t)data - offset) % DISK_ALIGNMENT != 0)
        return write_all(file->fd, offset, bytes, size);

    size_t start = ROUND_UP(offset, DISK_ALIGNMENT) - offset;
    size_t end = size - (offset + size) % DISK_ALIGNMENT;
    int result = write_all(file->fd, offset, bytes, start);

    if (result == 0)
        result = write_all(file->direct_fd, offset + start, bytes + start, end - start);
    if (result == EINVAL) { /* the file system wants another alignment */
        close(file->direct_fd);
        file->direct_fd = -1;
        return write_all(file->fd, offset, bytes, size);
    }
    return result != 0 ? result : write_all(file->fd, offset + end, bytes + end, size - end);
}

/* Moves *offset and empties the parts as it goes, so that another call can go on from there. */
static int transfer_all(int fd, enum disk_direction direction, uint64_t *offset,
                        struct iovec *parts, int count)
{
    for (size_t done = 0;;) {
        for (; count > 0 && done >= parts->iov_len; count--) {
            done -= parts->iov_len;
            parts++->iov_len = 0;
        }
        if (count == 0)
            return 0;
        *parts = (struct iovec){(uint8_t *)parts->iov_base + done, parts->iov_len - done};

        ssize_t n = (direction == TO_DISK ? pwritev : preadv)(fd, parts, count, (off_t)*offset);
        if (n == 0 || (n < 0 && errno != EINTR))
            return n == 0 ? EIO : errno;
        done = (size_t)MAX(n, 0);
        *offset += done;
    }
}

static int transfer(struct disk_file *file, enum disk_direction direction, uint64_t offset,
                    struct iovec *parts, int count)
{
    int result = file->direct_fd < 0
                     ? EINVAL
                     : transfer_all(file->direct_fd, direction, &offset, parts, count);

    if (result != EINVAL)
        return result;
    result = transfer_all(file->fd, direction, &offset, parts, count);
    if (result == 0 && !atomic_exchange(&file->disk->lacks_direct, true))
        log_warning("the file system of %s does not allow O_DIRECT, so values go through the page "
                    "cache, which costs memory and CPU time; ext4 and XFS allow it",
                    file->disk->path);
    return result;
}

static int allocate(struct disk_file *file, uint64_t offset, uint64_t size)
{
    int result;

    do
        result = result_of(fallocate(file->fd, FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size));
    while (result == EINTR);
    return result == EOPNOTSUPP || result == ENOSYS ? 0 : result;
}

static int footprint(struct disk_file *file, uint64_t *size)
{
    struct stat about;

    if (fstat(file->fd, &about) < 0)
        return errno;
    *size = (uint64_t)about.st_blocks * S_BLKSIZE;
    return 0;
}

static int truncate_file(struct disk_file *file, uint64_t size)
{
    return result_of(ftruncate(file->fd, (off_t)size));
}

static int sync_file(struct disk_file *file)
{
    return result_of(fdatasync(file->fd));
}

static int list(struct disk *disk, void (*visit)(void *context, const char *name), void *context)
{
    struct dirent **entries;
    int count = scandirat(directory_fd(disk), ".", &entries, NULL, NULL);

    if (count < 0)
        return errno;
    for (int i = 0; i < count; i++) {
        visit(context, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return 0;
}

static int rename_file(struct disk *disk, const char *from, const char *to)
{
    return result_of(renameat(directory_fd(disk), from, directory_fd(disk), to));
}

static int remove_file(struct disk *disk, const char *name)
{
    return result_of(unlinkat(directory_fd(disk), name, 0));
}

static int sync_names(struct disk *disk)
{
    return result_of(fsync(directory_fd(disk)));
}

static int set_aside(struct disk *disk, const char *name, const char *folder)
{
    if (mkdirat(directory_fd(disk), folder, 0700) < 0 && errno != EEXIST)
        return errno;

    int fd = openat(directory_fd(disk), folder, O_RDONLY | O_NOFOLLOW | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno;
    inherit_owner(disk, fd);
    int result = result_of(linkat(directory_fd(disk), name, fd, name, 0));
    if (result == 0)
        result = result_of(fsync(fd));
    close(fd);
    return result != 0 ? result : sync_names(disk);
}

static int free_bytes(struct disk *disk, uint64_t *size)
{
    struct statvfs about;

    if (fstatvfs(directory_fd(disk), &about) < 0)
        return errno;
    /* A file system with no limit reports no blocks at all. */
    *size = about.f_blocks == 0 ? UINT64_MAX : (uint64_t)about.f_bavail * about.f_frsize;
    return 0;
}

static const struct disk real_functions = {
    .open = open_file,
    .close = close_file,
    .size = file_size,
    .read = read_file,
    .write = write_file,
    .allocate = allocate,
    .footprint = footprint,
    .truncate = truncate_file,
    .sync = sync_file,
    .list = list,
    .rename = rename_file,
    .remove = remove_file,
    .set_aside = set_aside,
    .sync_names = sync_names,
    .free_bytes = free_bytes,
    .transfer = transfer,
};

/* Makes one directory, and syncs its parent so that it is there after a power loss. */
static int make_directory(const char *path)
{
    char parent[PATH_MAX + sizeof "/.."];

    if (mkdir(path, 0700) < 0)
        return errno == EEXIST ? 0 : errno;
    snprintf(parent, sizeof parent, "%s/..", path);

    int fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno;
    int result = result_of(fsync(fd));
    close(fd);
    return result;
}

static int open_directory(const char *path, int *fd)
{
    char part[PATH_MAX];

    for (size_t size = 1; size <= strlen(path) && size < sizeof part; size++) {
        if (path[size] != '/' && path[size] != '\0')
            continue;
        snprintf(part, size + 1, "%s", path);

        int result = access(part, F_OK) == 0 ? 0 : make_directory(part);
        if (result != 0)
            return result;
    }
    *fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return result_of(*fd);
}

enum status disk_open(const char *setting, const char *path, struct disk **disk, struct error *err)
{
    struct real_disk real = {.disk = real_functions, .fd = -1};
    enum status status;

    text_escape(real.path, sizeof real.path, path, strlen(path));
    errno = open_directory(path, &real.fd);
    if (errno != 0)
        return FAIL(err, STATUS_SYSTEM,
                    "cannot open %s %s: %m; name a directory that this user may write to", setting,
                    real.path);

    if (flock(real.fd, LOCK_EX | LOCK_NB) < 0) {
        status = errno == EWOULDBLOCK
                     ? FAIL(err, STATUS_UNAVAILABLE,
                            "%s %s is locked, in use by another kvd; stop that one, or "
                            "name another directory",
                            setting, real.path)
                     : FAIL(err, STATUS_SYSTEM, "cannot lock %s %s: %m; use a local file system",
                            setting, real.path);
        goto close_directory;
    }

    struct real_disk *opened = malloc(sizeof *opened);
    if (!opened) {
        status = FAIL(err, STATUS_NO_MEMORY, "no memory to open %s; free some", setting);
        goto close_directory;
    }
    *opened = real;
    opened->disk.path = opened->path;
    *disk = &opened->disk;
    return STATUS_OK;

close_directory:
    close(real.fd);
    return status;
}

void disk_close(struct disk *disk)
{
    close(directory_fd(disk));
    free(CONTAINER_OF(disk, struct real_disk, disk));
}

static bool is_full(int result)
{
    return result == ENOSPC || result == EDQUOT || result == EFBIG;
}

bool disk_may_retry(int result)
{
    return is_full(result) || result == EMFILE || result == ENFILE || result == ENOMEM;
}

enum status disk_check(const struct disk *disk, int result, const char *verb, const char *name,
                       struct error *err)
{
    const char *remedy = "check the disk and the kernel's log";

    if (result == 0)
        return STATUS_OK;
    if (is_full(result))
        remedy = "make room on that disk";
    else if (result == EACCES || result == EPERM || result == EROFS)
        remedy = "let kvd's user read and write that directory and its files";
    else if (result == EMFILE || result == ENFILE)
        remedy = "raise ulimit -n or the unit's LimitNOFILE";
    else if (result == ENOMEM)
        remedy = "free some memory";
    errno = result;
    return FAIL(err, disk_may_retry(result) ? STATUS_STORAGE : STATUS_SYSTEM,
                "cannot %s %s/%s: %m; %s", verb, disk->path, name, remedy);
}

enum status disk_check_sync(const struct disk *disk, int result, const char *name,
                            struct error *err)
{
    if (disk_check(disk, result, "sync", name, err) == STATUS_OK)
        return STATUS_OK;
    err->status = STATUS_SYSTEM;
    return STATUS_SYSTEM;
}

static enum status write_whole(struct disk *disk, const char *name, struct bytes data,
                               struct error *err)
{
    struct disk_file *file;
    int result = disk->open(disk, name, DISK_CREATE, &file);

    if (result != 0)
        return disk_check(disk, result, "create", name, err);

    result = disk->write(file, 0, data.data, data.size);
    enum status status = disk_check(disk, result, "write", name, err);
    if (status == STATUS_OK)
        status = disk_check_sync(disk, disk->sync(file), name, err);
    disk->close(file);
    return status;
}

enum status disk_replace(struct disk *disk, const char *name, const char *next_name,
                         struct bytes data, struct error *err)
{
    enum status status = write_whole(disk, next_name, data, err);

    if (status == STATUS_OK)
        status = disk_check_sync(disk, disk->sync_names(disk), "", err);
    if (status == STATUS_OK)
        status = disk_check(disk, disk->rename(disk, next_name, name), "replace", name, err);
    if (status != STATUS_OK)
        disk->remove(disk, next_name);
    return status;
}

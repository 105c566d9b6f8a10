/*
 * Preloaded into kvd: writes, syncs and the disk tier's reads hang for as long as the file
 * $HUNG_DISK exists. The tier's reads and writes fail while $FAILING_DISK exists, with the errno
 * that is that file's size. While $SLOW_DISK exists, each takes as many milliseconds as that file
 * has bytes. With $NO_DIRECT, they fail as where there is no O_DIRECT.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { PAUSE_US = 2000 };

static void hang(void)
{
    const char *path = getenv("HUNG_DISK");

    while (path && access(path, F_OK) == 0)
        usleep(PAUSE_US);
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset)
{
    hang();
    return syscall(SYS_pwrite64, fd, buf, n, offset);
}

static ssize_t transfer(long call, int fd, const struct iovec *parts, int count, off_t offset)
{
    const char *path = getenv("FAILING_DISK");
    const char *slow = getenv("SLOW_DISK");
    struct stat about;

    hang();
    if (slow && stat(slow, &about) == 0)
        usleep((useconds_t)about.st_size * 1000);
    if (path && stat(path, &about) == 0)
        errno = (int)about.st_size;
    else if (getenv("NO_DIRECT") && (fcntl(fd, F_GETFL) & O_DIRECT))
        errno = EINVAL;
    else
        return syscall(call, fd, parts, count, offset, 0);
    return -1;
}

ssize_t preadv(int fd, const struct iovec *iovec, int count, off_t offset)
{
    return transfer(SYS_preadv, fd, iovec, count, offset);
}

ssize_t pwritev(int fd, const struct iovec *iovec, int count, off_t offset)
{
    return transfer(SYS_pwritev, fd, iovec, count, offset);
}

int fdatasync(int fildes)
{
    hang();
    return (int)syscall(SYS_fdatasync, fildes);
}

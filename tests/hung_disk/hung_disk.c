/* Preloaded into kvd: writes and syncs hang for as long as the file $HUNG_DISK exists. */
#include <stdlib.h>
#include <sys/syscall.h>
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

int fdatasync(int fildes)
{
    hang();
    return (int)syscall(SYS_fdatasync, fildes);
}

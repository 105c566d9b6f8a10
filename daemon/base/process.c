#include "daemon/base/process.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "proto/base/clock.h"

/* For where /proc is not mounted. */
enum { USUAL_MAPPING_LIMIT = 65530, PROBED_DESCRIPTORS = 4096 };

enum { EXIT_SIGNALLED = 128 }; /* plus the signal's number, as a shell reports it */

static _Atomic uint64_t kept_from_buffers;
static _Atomic uint64_t kept_from_connections;

static sigset_t awaited_signals(void)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGHUP);
    return set;
}

/* Else a journal file could become standard error, and be logged into. */
static void open_standard_descriptors(void)
{
    int fd;

    do
        fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);
}

static void raise_limit(unsigned resource)
{
    struct rlimit limit;

    if (getrlimit(resource, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(resource, &limit);
    }
}

static void end_on_signal(int number)
{
    _exit(EXIT_SIGNALLED + number);
}

/* The handlers serve only until process_prepare() blocks their signals. */
void process_cope_as_init(void)
{
    if (getpid() != 1)
        return;
    signal(SIGTERM, end_on_signal);
    signal(SIGINT, end_on_signal);
    signal(SIGCHLD, SIG_IGN);
}

void process_prepare(void)
{
    sigset_t awaited = awaited_signals();

    pthread_sigmask(SIG_BLOCK, &awaited, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    open_standard_descriptors();
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
}

uint64_t process_descriptor_limit(void)
{
    struct rlimit limit;

    return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 0;
}

uint64_t process_count_descriptors(void)
{
    DIR *listing = opendir("/proc/self/fd");
    uint64_t count = 0;

    if (!listing) {
        for (int fd = 0; fd < PROBED_DESCRIPTORS; fd++)
            count += fcntl(fd, F_GETFD) >= 0;
        return count;
    }
    for (const struct dirent *entry; (entry = readdir(listing));)
        count += entry->d_name[0] != '.';
    closedir(listing);
    return count;
}

uint64_t process_mapping_limit(void)
{
    int fd = open("/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC);
    char text[32] = "";

    if (fd < 0)
        return USUAL_MAPPING_LIMIT;
    uint64_t limit = read(fd, text, sizeof text - 1) > 0 ? strtoull(text, NULL, 10) : 0;
    close(fd);
    return limit > 0 ? limit : USUAL_MAPPING_LIMIT;
}

void process_keep_descriptors(uint64_t own, uint64_t for_buffers)
{
    atomic_store(&kept_from_buffers, own);
    atomic_store(&kept_from_connections, own + for_buffers);
}

bool process_may_keep_connection(int fd)
{
    return (uint64_t)fd + atomic_load(&kept_from_connections) < process_descriptor_limit();
}

bool process_may_keep_buffer(int fd)
{
    return (uint64_t)fd + atomic_load(&kept_from_buffers) < process_descriptor_limit();
}

enum status process_out_of_descriptors(struct error *err)
{
    return FAIL(err, STATUS_LIMIT,
                "kvd's clients have all they may of its limit of %" PRIu64 " open files; close "
                "idle clients, or " PROCESS_DESCRIPTOR_REMEDY,
                process_descriptor_limit());
}

struct process_usage process_measure(void)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    FILE *file = fopen("/proc/self/statm", "re");
    char line[128] = "";
    struct timespec cpu = {0};
    char *rest;

    if (file && !fgets(line, sizeof line, file))
        line[0] = '\0';
    if (file)
        fclose(file);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
    uint64_t virtual_pages = strtoull(line, &rest, 10);
    return (struct process_usage){.cpu_ns = (uint64_t)cpu.tv_sec * NS_PER_S + (uint64_t)cpu.tv_nsec,
                                  .resident_bytes = strtoull(rest, NULL, 10) * page,
                                  .virtual_bytes = virtual_pages * page};
}

int process_wait_signal(uint64_t deadline_ns)
{
    sigset_t awaited = awaited_signals();

    for (uint64_t now_ns; (now_ns = clock_now_ns()) < deadline_ns;) {
        uint64_t left_ns = deadline_ns - now_ns;
        struct timespec left = {(time_t)(left_ns / NS_PER_S), (long)(left_ns % NS_PER_S)};
        int number = sigtimedwait(&awaited, NULL, deadline_ns == NEVER ? NULL : &left);
        if (number > 0)
            return number;
    }
    return 0;
}

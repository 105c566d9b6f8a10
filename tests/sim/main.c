/*
 * simulator fixed|managed FIRST_SEED COUNT [SECONDS]: runs seeds of that kind of cluster until
 * either bound, and says what they did.
 */
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "tests/sim/sim.h"

enum { LONGEST_SEED_S = 120 };

struct sim sim;

static char replay[160];
static char last_logged[1024];

uint64_t sim_below(uint64_t limit)
{
    uint64_t x = sim.random += UINT64_C(0x9e3779b97f4a7c15);

    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return (uint64_t)((unsigned __int128)(x ^ x >> 31) * limit >> 64);
}

bool sim_fill(void *out, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)out)[i] = (uint8_t)sim_below(256);
    return true;
}

void sim_fail(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    printf("\n%s", replay);
    fflush(stdout);
    _exit(1);
}

void sim_trace(const char *format, ...)
{
    va_list args;

    if (!sim.traces)
        return;
    fprintf(stderr, "%11.3f ms: ", (double)sim.now_ns / NS_PER_MS);
    va_start(args, format);
    vfprintf(stderr, format, args);
    va_end(args);
    fputc('\n', stderr);
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
/* Faults make the nodes log errors, so only the last is kept: it may be a failed assertion. */
__attribute__((format(printf, 3, 4))) void
__wrap_log_write(struct log_site *site, enum log_level level, const char *format, ...)
{
    va_list args;

    (void)site;
    if (!sim.traces && level != LOG_LEVEL_ERROR)
        return;
    va_start(args, format);
    vsnprintf(last_logged, sizeof last_logged, format, args);
    va_end(args);
    sim_trace("node %u logs: %s", node_index(sim.running), last_logged);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void name_seed(int signal_number)
{
    if (signal_number == SIGABRT && write(STDERR_FILENO, last_logged, strlen(last_logged)) > 0)
        (void)!write(STDERR_FILENO, "\n", 1);
    if (write(STDOUT_FILENO, replay, strlen(replay)) >= 0)
        signal(signal_number, SIG_DFL);
    raise(signal_number);
}

static int open_descriptors(void)
{
    int count = 0;

    for (int fd = 0; fd < 64; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

static void run_seed(uint64_t seed)
{
    int64_t allocations = sim_live_allocations();
    int descriptors = open_descriptors();

    snprintf(replay, sizeof replay,
             "seed %lu failed; replay it with: make soak CLUSTER=%s SEED=%lu SEEDS=1\n", seed,
             sim.managed ? "managed" : "fixed", seed);
    last_logged[0] = '\0';
    alarm(LONGEST_SEED_S);
    sim.seed = sim.random = seed;
    (sim.managed ? managed_play : fixed_play)();
    clients_end();
    sim_run(sim.now_ns + 20 * NS_PER_MS, NULL);
    EACH_NODE (node) {
        node_check_idle(node);
        node_stop(node, true);
        node_end(node);
    }
    etcd_end();
    maps_end();
    network_clear();
    wires_free();
    events_check();
    SIM_CHECK(sim_live_allocations() == allocations);
    SIM_CHECK(open_descriptors() == descriptors);
}

int main(int argc, char **argv)
{
    sim.managed = argc > 1 && strcmp(argv[1], "managed") == 0;
    if (argc < 4 || (!sim.managed && strcmp(argv[1], "fixed") != 0)) {
        fprintf(stderr, "usage: simulator fixed|managed FIRST_SEED COUNT [SECONDS]\n");
        return 2;
    }
    uint64_t first = strtoull(argv[2], NULL, 10);
    uint64_t count = strtoull(argv[3], NULL, 10);
    uint64_t until_ns = argc > 4 ? clock_now_ns() + strtoull(argv[4], NULL, 10) * NS_PER_S : NEVER;

    sim.traces = getenv("KVD_TEST_LOG") != NULL;
    /* Getting each ring's pages from the kernel anew would take longer than the rest of a seed. */
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    signal(SIGSEGV, name_seed);
    signal(SIGABRT, name_seed);
    signal(SIGALRM, name_seed);

    uint64_t ran = 0;
    for (; ran < count && clock_now_ns() < until_ns; ran++)
        run_seed(first + ran);
    printf("seeds %lu\nfirst_seed %lu\n", ran, first);
#define AS_LINE(name) printf(#name " %lu\n", sim.tallies.name);
    SIM_TALLIES(AS_LINE)
    if (sim.managed) {
        SIM_MANAGED_TALLIES(AS_LINE)
    }
#undef AS_LINE
    return 0;
}

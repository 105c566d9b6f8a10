/* simulator FIRST_SEED COUNT [SECONDS]: runs seeds until either bound, and says what they did. */
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "tests/sim/sim.h"

enum { STEPS = 120, LONGEST_SEED_S = 120 };

struct sim sim;

static char replay[128];

uint64_t sim_below(uint64_t limit)
{
    uint64_t x = sim.random += UINT64_C(0x9e3779b97f4a7c15);

    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return (x ^ x >> 31) % limit;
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

static void name_seed(int signal_number)
{
    if (write(STDOUT_FILENO, replay, strlen(replay)) >= 0)
        signal(signal_number, SIG_DFL);
    raise(signal_number);
}

/* Each seed leaves some faults out, so that the others get to matter. */
static uint32_t rate_up_to(uint32_t most)
{
    return sim_below(2) ? 1 + (uint32_t)sim_below(most) : 0;
}

static void choose_world(void)
{
    static const enum storage_mode modes[] = {STORAGE_ALWAYS, STORAGE_ALWAYS, STORAGE_ALWAYS,
                                              STORAGE_SECOND, STORAGE_SECOND, STORAGE_SHUTDOWN};
    struct error err;

    sim.now_ns = NS_PER_S;
    sim.members.count = 0;
    for (uint64_t i = 0, count = sim_below(2) ? 1 : 2 + sim_below(SIM_NODES - 1); i < count; i++)
        members_add(&sim.members, (char[]){(char)('a' + i), '\0'}, &err);
    sim.memory = 4 << 20;
    sim.evict = sim_below(4) == 0;
    sim.persistent = sim_below(2);
    sim.mode = modes[sim_below(COUNT_OF(modes))];
    sim.frame_size = WIRE_MIN_FRAME << sim_below(5);
    sim.faults = (struct faults){.drop = rate_up_to(200)};
    sim.faults.duplicate = rate_up_to(200);
    sim.faults.delay = rate_up_to(300);
    sim.faults.tear = rate_up_to(400);
    sim.faults.move = rate_up_to(30);
    sim.faults.allocation = rate_up_to(20);
}

static void cause_trouble(void)
{
    struct sim_node *node = &sim.nodes[sim_below(sim.members.count)];

    switch (sim_below(9)) {
    case 0:
        clients_kill_one();
        break;
    case 1:
        node_pause(node, sim.now_ns + sim_below(2 * NS_PER_MS * SIM_TIMEOUT_MS));
        break;
    case 2:
        node_trouble_disk(node);
        break;
    case 3:
        node_mend_disk(node);
        break;
    case 4:
        sim_run(sim.now_ns + (NS_PER_MS << sim_below(18)), NULL);
        break;
    case 5:
        sim.tallies.clock_steps++;
        clock_step(&node->clock, (int64_t)(sim_below(2) ? 1 : -1) * (1 << sim_below(22)));
        break;
    default:
        if (node->server)
            node_stop(node, sim_below(4) == 0);
    }
}

static void calm_down(void)
{
    sim.faults = (struct faults){0};
    EACH_NODE (node) {
        if (node->server && node->disk && sim_below(2))
            node_stop(node, false);
        node_settle(node);
    }
    clients_drain();
    sim_run(sim.now_ns + 3 * NS_PER_S, NULL);
}

/* While other faults strike, a timeout is a fair answer. On a link that only loses, it is not. */
static void check_loss_is_mended(bool crowded)
{
    sim.faults = (struct faults){.drop = 30, .duplicate = 30, .tear = 30};
    clients_check_all_works();
    if (crowded)
        clients_check_crowd_is_served();
    sim.faults = (struct faults){0};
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

    snprintf(replay, sizeof replay, "seed %lu failed; replay it with: make soak SEED=%lu SEEDS=1\n",
             seed, seed);
    alarm(LONGEST_SEED_S);
    sim.seed = sim.random = seed;
    choose_world();
    EACH_NODE (node)
        node_begin(node);
    clients_begin();

    uint64_t ballast_step = sim_below(8) ? STEPS : sim_below(STEPS / 2);
    uint64_t crowd_step = sim.evict && sim_below(4) == 0 ? sim_below(STEPS) : STEPS;
    uint32_t trouble = rate_up_to(100) + 10;
    for (uint64_t step = 0; step < STEPS; step++) {
        EACH_NODE (node)
            if (!node->server && (step == 0 || sim_below(3) == 0))
                node_start(node);
        if (step == ballast_step)
            clients_add_ballast();
        if (step == crowd_step)
            clients_crowd();
        clients_act();
        sim_run(sim.now_ns + (NS_PER_US << sim_below(sim_below(4) ? 7 : 13)), NULL);
        if (sim_chance(trouble))
            cause_trouble();
    }

    calm_down();
    clients_check_all_works();
    check_loss_is_mended(crowd_step < STEPS);
    clients_end();
    sim_run(sim.now_ns + 20 * NS_PER_MS, NULL);
    EACH_NODE (node) {
        node_check_idle(node);
        node_stop(node, true);
        node_end(node);
    }
    network_clear();
    wires_free();
    events_check();
    SIM_CHECK(sim_live_allocations() == allocations);
    SIM_CHECK(open_descriptors() == descriptors);
}

int main(int argc, char **argv)
{
    if (argc < 3) {
        fprintf(stderr, "usage: simulator FIRST_SEED COUNT [SECONDS]\n");
        return 2;
    }
    uint64_t first = strtoull(argv[1], NULL, 10);
    uint64_t count = strtoull(argv[2], NULL, 10);
    uint64_t until_ns = argc > 3 ? clock_now_ns() + strtoull(argv[3], NULL, 10) * NS_PER_S : NEVER;

    log_set_level(getenv("KVD_TEST_LOG") ? LOG_LEVEL_DEBUG : LOG_LEVEL_ERROR);
    /* Clearing huge pages would take longer than the rest of a seed. */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    signal(SIGSEGV, name_seed);
    signal(SIGABRT, name_seed);
    signal(SIGALRM, name_seed);

    uint64_t ran = 0;
    for (; ran < count && clock_now_ns() < until_ns; ran++)
        run_seed(first + ran);
    printf("seeds %lu\nfirst_seed %lu\n", ran, first);
#define AS_LINE(name) printf(#name " %lu\n", sim.tallies.name);
    SIM_TALLIES(AS_LINE)
#undef AS_LINE
    return 0;
}

#include "daemon/serve/topology.h"

#include <numa.h>
#include <numaif.h>

#include "daemon/base/cgroup.h"
#include "daemon/store/pool.h"

enum { MOST_CHOSEN_WORKERS = 64 };

static uint32_t node_of(int cpu)
{
    int node = numa_available() < 0 ? 0 : numa_node_of_cpu(cpu);

    return node < 0 ? 0 : (uint32_t)node;
}

static int nth_cpu(const cpu_set_t *cpus, uint32_t n)
{
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, cpus) && n-- == 0)
            return (int)cpu;
    return 0;
}

uint32_t topology_count_workers(const struct server_config *config, uint32_t cpu_count)
{
    if (config->workers > 0)
        return config->workers;
    /* Once a quota is spent, the kernel stops every thread for the rest of the period. */
    if (config->millicpus > 0)
        cpu_count = (uint32_t)MIN(cpu_count, config->millicpus / MILLICPUS_PER_CPU);

    /* A busy worker spins, so leave half of an unlisted machine to clients and the kernel. */
    uint32_t wanted = CPU_COUNT(&config->cpus) > 0
                          ? MIN(cpu_count, (uint32_t)WIRE_MAX_WORKERS)
                          : MIN(cpu_count / 2, (uint32_t)MOST_CHOSEN_WORKERS);
    return MAX(1, MIN(wanted, pool_most_partitions(config->memory)));
}

enum status topology_choose(const struct server_config *config, struct topology *topology,
                            struct error *err)
{
    bool pinned = CPU_COUNT(&config->cpus) > 0;
    cpu_set_t allowed;

    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot list the CPUs: %m");
    const cpu_set_t *cpus = pinned ? &config->cpus : &allowed;
    uint32_t count = (uint32_t)CPU_COUNT(cpus);

    *topology = (struct topology){.workers = topology_count_workers(config, count)};
    for (uint32_t i = 0; i < topology->workers; i++) {
        int cpu = nth_cpu(cpus, pinned ? i % count : i * count / topology->workers);
        topology->cpus[i] = pinned ? cpu : -1;
        topology->numa_nodes[i] = node_of(cpu);
        topology->several_nodes |= topology->numa_nodes[i] != topology->numa_nodes[0];
    }
    return STATUS_OK;
}

bool topology_enter(int cpu, uint32_t numa_node)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    if (cpu >= 0)
        CPU_SET((size_t)cpu, &cpus);
    else if (sched_getaffinity(0, sizeof cpus, &cpus) != 0)
        return false;
    for (int other = 0; cpu < 0 && other < CPU_SETSIZE; other++)
        if (CPU_ISSET((size_t)other, &cpus) && node_of(other) != numa_node)
            CPU_CLR((size_t)other, &cpus);
    return sched_setaffinity(0, sizeof cpus, &cpus) == 0;
}

void topology_place(uint64_t address, size_t size, uint32_t numa_node)
{
    int policy;

    if (get_mempolicy(&policy, NULL, 0, NULL, 0) != 0 || policy != MPOL_DEFAULT)
        return;
    struct bitmask *nodes = numa_bitmask_setbit(numa_allocate_nodemask(), numa_node);
    /* It fails for a node that has no memory, or none that we may use. Any other will do then. */
    (void)mbind(pointer_to(address), size, MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0);
    numa_free_nodemask(nodes);
}

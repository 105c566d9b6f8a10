/* How many workers there are, and where each runs. */
#pragma once

#include "daemon/serve/server.h"

struct topology {
    uint32_t workers;
    int cpus[WIRE_MAX_WORKERS]; /* or -1 if not pinned */
    uint32_t numa_nodes[WIRE_MAX_WORKERS];
    bool several_nodes;
};

/* cpu_count is the number of config->cpus, or if there are none, of the CPUs that kvd may use. */
uint32_t topology_count_workers(const struct server_config *config, uint32_t cpu_count);

enum status topology_choose(const struct server_config *config, struct topology *topology,
                            struct error *err);

/* Binds the calling thread to its CPU, or else to its NUMA node, whose memory it then gets. */
bool topology_enter(int cpu, uint32_t numa_node);

/*
 * These pages will come from this node if it has them, whoever touches them first: a worker, a
 * thread that recovers data, or a driver that pins them. A policy set by numactl goes before this.
 */
void topology_place(uint64_t address, size_t size, uint32_t numa_node);

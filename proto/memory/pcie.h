/*
 * Where GPUs and NICs lie on PCIe, and which NICs should therefore reach a GPU's memory. A NIC can
 * register the memory of any GPU, but through the CPU's host bridge it is slower than a copy.
 *
 * Threads: any.
 */
#pragma once

#include "proto/base/bytes.h"
#include "proto/base/error.h"
#include "proto/memory/gpu.h"

#define PCIE_SYSFS "/sys"

enum { PCIE_PATH_SIZE = 256, PCIE_MOST_NICS = 32 };

struct pcie_place {
    char path[PCIE_PATH_SIZE]; /* from the host bridge down to the device; "" if it is not known */
    int numa_node;             /* or -1 */
};

struct pcie_place pcie_find_gpu(const char *sysfs, const char *pci_address);
struct pcie_place pcie_find_nic(const char *sysfs, const char *device);

/* A distance is never 0, and less is nearer. Below these, it counts the links through switches. */
enum {
    PCIE_UNKNOWN = PCIE_PATH_SIZE, /* a software device, or a tree that is hidden */
    PCIE_HOST_BRIDGE,
    PCIE_TWO_BRIDGES,
    PCIE_TWO_SOCKETS
};

uint32_t pcie_distance(const struct pcie_place *a, const struct pcie_place *b);

/* The same from a NIC to an open GPU. PCIE_UNKNOWN if `gpu` is NULL, or cannot be described. */
uint32_t pcie_distance_to_gpu(const struct pcie_place *nic, struct gpu *gpu);

/* One word for a distance: "switch", "bridge", "node", "socket" or "unknown". */
const char *pcie_distance_name(uint32_t distance);

/* The setting gpu.direct and $KVD_GPU_DIRECT, in the order of their words. */
enum gpu_direct { GPU_DIRECT_AUTO, GPU_DIRECT_ALWAYS, GPU_DIRECT_NEVER };

enum status gpu_direct_from_environment(enum gpu_direct *rule, struct error *err);

bool pcie_allows_direct(uint32_t distance, enum gpu_direct rule);

/*
 * The NICs that should carry a GPU's memory: the nearest of those that have a bit in `usable`,
 * where NIC i is at distances[i]. 0 if the memory should be staged.
 */
uint32_t pcie_choose(const uint32_t *distances, uint32_t usable, enum gpu_direct rule);

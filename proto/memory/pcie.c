#include "proto/memory/pcie.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/base/text.h"

static int read_numa_node(const char *directory)
{
    char path[PATH_MAX];
    char text[16];

    snprintf(path, sizeof path, "%s/numa_node", directory);
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    int node = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : -1;
    fclose(file);
    return node;
}

/* A device's directory lies below those of its bridges: devices/pci0000:00/0000:00:01.0/... */
static struct pcie_place find(const char *link)
{
    struct pcie_place place = {.numa_node = -1};
    char *directory = realpath(link, NULL);
    const char *devices = directory ? strstr(directory, "/devices/") : NULL;
    const char *root = devices ? strstr(devices, "/pci") : NULL;

    if (root) {
        snprintf(place.path, sizeof place.path, "%s/", root + 1);
        place.numa_node = read_numa_node(directory);
    }
    free(directory);
    return place;
}

struct pcie_place pcie_find_gpu(const char *sysfs, const char *pci_address)
{
    char link[PATH_MAX];

    snprintf(link, sizeof link, "%s/bus/pci/devices/%s", sysfs, pci_address);
    return find(link);
}

struct pcie_place pcie_find_nic(const char *sysfs, const char *device)
{
    char link[PATH_MAX];

    snprintf(link, sizeof link, "%s/class/infiniband/%s/device", sysfs, device);
    return find(link);
}

static uint32_t steps_in(const char *path, size_t size)
{
    uint32_t steps = 0;

    for (size_t i = 0; i < size; i++)
        steps += path[i] == '/';
    return steps;
}

uint32_t pcie_distance(const struct pcie_place *a, const struct pcie_place *b)
{
    size_t same = 0;

    if (!a->path[0] || !b->path[0])
        return PCIE_UNKNOWN;
    while (a->path[same] && a->path[same] == b->path[same])
        same++;

    /* The first step is the host bridge, and the second one of its ports. */
    uint32_t shared = steps_in(a->path, same);
    if (shared == 0)
        return a->numa_node == b->numa_node ? PCIE_TWO_BRIDGES : PCIE_TWO_SOCKETS;
    if (shared == 1)
        return PCIE_HOST_BRIDGE;
    uint32_t links =
        steps_in(a->path, strlen(a->path)) + steps_in(b->path, strlen(b->path)) - 2 * shared;
    return MAX(links, 1U);
}

uint32_t pcie_distance_to_gpu(const struct pcie_place *nic, struct gpu *gpu)
{
    struct gpu_description description;
    struct error ignored;

    if (!gpu || gpu_describe(gpu, &description, &ignored) != STATUS_OK)
        return PCIE_UNKNOWN;
    struct pcie_place place = pcie_find_gpu(PCIE_SYSFS, description.pci_address);
    return pcie_distance(nic, &place);
}

const char *pcie_distance_name(uint32_t distance)
{
    static const char *const names[] = {"unknown", "bridge", "node", "socket"};

    return distance < PCIE_UNKNOWN ? "switch" : names[distance - PCIE_UNKNOWN];
}

enum status gpu_direct_from_environment(enum gpu_direct *rule, struct error *err)
{
    static const char *const words[] = {"auto", "always", "never"};
    const char *text = secure_getenv("KVD_GPU_DIRECT");

    for (size_t i = 0; i < COUNT_OF(words); i++) {
        *rule = (enum gpu_direct)i;
        if (!text || !text[0] || strcasecmp(text, words[i]) == 0)
            return STATUS_OK;
    }
    return FAIL(err, STATUS_INVALID, "$KVD_GPU_DIRECT is \"%s\"; use auto, always or never",
                ESCAPED(text));
}

bool pcie_allows_direct(uint32_t distance, enum gpu_direct rule)
{
    return rule == GPU_DIRECT_AUTO ? distance <= PCIE_UNKNOWN : rule == GPU_DIRECT_ALWAYS;
}

uint32_t pcie_choose(const uint32_t *distances, uint32_t usable, enum gpu_direct rule)
{
    uint32_t least = UINT32_MAX;
    uint32_t nearest = 0;

    EACH_BIT (i, usable) {
        if (distances[i] < least)
            nearest = 0;
        least = MIN(least, distances[i]);
        nearest |= (uint32_t)(distances[i] == least) << i;
    }
    return pcie_allows_direct(least, rule) ? nearest : 0;
}

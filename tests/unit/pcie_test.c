/* The choice of a GPU's NIC, on made-up sysfs trees. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/memory/pcie.h"

static char sysfs[64];
static uint32_t nic_count;

static void make_parents(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

static void add_device(const char *link_name, const char *place, int numa_node)
{
    char target[PATH_MAX];
    char link[PATH_MAX];

    snprintf(target, sizeof target, "%s/devices/%s/numa_node", sysfs, place);
    make_parents(target);
    FILE *file = fopen(target, "w");
    fprintf(file, "%d\n", numa_node);
    fclose(file);
    *strrchr(target, '/') = '\0';
    snprintf(link, sizeof link, "%s/%s", sysfs, link_name);
    make_parents(link);
    assert_int_equal(symlink(target, link), 0);
}

static void add_gpu(int number, const char *place, int numa_node)
{
    char link[64];

    snprintf(link, sizeof link, "bus/pci/devices/gpu%d", number);
    add_device(link, place, numa_node);
}

static void add_nic(const char *place, int numa_node)
{
    char link[64];

    snprintf(link, sizeof link, "class/infiniband/mlx5_%u/device", nic_count++);
    add_device(link, place, numa_node);
}

/*
 * Eight GPUs on two sockets. Each of four host bridges has a switch with two more below it, and
 * each of those has one GPU and one NIC. The NICs are numbered against the GPUs.
 */
static void add_eight_pairs(void)
{
    char place[PCIE_PATH_SIZE];

    for (int i = 0; i < 16; i++) {
        int pair = i < 8 ? i : 15 - i;
        int bus = pair / 2 * 0x40;
        snprintf(place, sizeof place,
                 "pci0000:%02x/0000:%02x:01.0/0000:%02x:00.0/0000:%02x:0%d.0/0000:%02x:00.0/"
                 "0000:%02x:0%d.0/0000:%02x:00.0",
                 bus, bus, bus + 1, bus + 2, pair % 2, bus + 3 + pair, bus + 16 + pair, i / 8,
                 bus + 32 + i);
        if (i < 8)
            add_gpu(pair, place, pair / 4);
        else
            add_nic(place, pair / 4);
    }
}

static uint32_t distance(int gpu, uint32_t nic)
{
    char name[32];

    snprintf(name, sizeof name, "gpu%d", gpu);
    struct pcie_place one = pcie_find_gpu(sysfs, name);
    snprintf(name, sizeof name, "mlx5_%u", nic);
    struct pcie_place other = pcie_find_nic(sysfs, name);
    return pcie_distance(&one, &other);
}

static uint32_t choice(int gpu, uint32_t usable, enum gpu_direct rule)
{
    uint32_t distances[PCIE_MOST_NICS];

    EACH_BIT (i, usable)
        distances[i] = distance(gpu, i);
    return pcie_choose(distances, usable, rule);
}

static void each_of_eight_gpus_takes_the_nic_on_its_own_switch(void **state)
{
    (void)state;
    add_eight_pairs();
    for (int gpu = 0; gpu < 8; gpu++)
        assert_int_equal(choice(gpu, 0xff, GPU_DIRECT_AUTO), 0x80 >> gpu);
    assert_string_equal(pcie_distance_name(distance(0, 6)), "switch");
    assert_string_equal(pcie_distance_name(distance(0, 5)), "node");
    assert_string_equal(pcie_distance_name(distance(0, 3)), "socket");
    assert_int_equal(choice(0, 0xff, GPU_DIRECT_NEVER), 0);
}

static void a_gpu_whose_nic_fails_takes_its_neighbours_and_then_is_staged(void **state)
{
    (void)state;
    add_eight_pairs();
    assert_int_equal(choice(0, 0x7f, GPU_DIRECT_AUTO), 0x40);
    assert_int_equal(choice(0, 0x3f, GPU_DIRECT_AUTO), 0);
    assert_int_equal(choice(0, 0x3f, GPU_DIRECT_ALWAYS), 0x30);
    assert_int_equal(choice(0, 0, GPU_DIRECT_ALWAYS), 0);
}

static void a_server_on_the_storage_fabric_is_reached_by_staging(void **state)
{
    enum { STORAGE = 0x300 };

    (void)state;
    add_eight_pairs();
    add_nic("pci0000:00/0000:00:03.0/0000:3f:00.0", 0);
    add_nic("pci0000:f0/0000:f0:03.0/0000:f1:00.0", 1);
    assert_string_equal(pcie_distance_name(distance(0, 8)), "bridge");
    for (int gpu = 0; gpu < 8; gpu++) {
        assert_int_equal(choice(gpu, STORAGE, GPU_DIRECT_AUTO), 0);
        assert_int_equal(choice(gpu, STORAGE, GPU_DIRECT_ALWAYS), gpu < 4 ? 0x100 : 0x200);
        assert_int_equal(choice(gpu, STORAGE | 0xff, GPU_DIRECT_AUTO), 0x80 >> gpu);
    }
}

static void one_nic_reaches_only_the_gpus_on_its_switch(void **state)
{
    (void)state;
    add_nic("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0", -1);
    add_gpu(0, "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0", -1);
    add_gpu(1, "pci0000:00/0000:00:01.1/0000:05:00.0", -1);
    assert_int_equal(choice(0, 1, GPU_DIRECT_AUTO), 1);
    assert_int_equal(choice(1, 1, GPU_DIRECT_AUTO), 0);
    assert_int_equal(choice(1, 1, GPU_DIRECT_ALWAYS), 1);
}

static void a_nic_that_is_not_on_pcie_is_tried(void **state)
{
    (void)state;
    add_gpu(0, "pci0000:00/0000:00:01.0/0000:01:00.0", 0);
    add_nic("virtual/infiniband/rxe0", 0);
    assert_string_equal(pcie_distance_name(distance(0, 0)), "unknown");
    assert_int_equal(choice(0, 3, GPU_DIRECT_AUTO), 3);
}

static void the_environment_overrides_the_rule(void **state)
{
    enum gpu_direct rule;
    struct error err;

    (void)state;
    setenv("KVD_GPU_DIRECT", "Never", 1);
    assert_int_equal(gpu_direct_from_environment(&rule, &err), STATUS_OK);
    assert_int_equal(rule, GPU_DIRECT_NEVER);
    setenv("KVD_GPU_DIRECT", "1", 1);
    assert_int_equal(gpu_direct_from_environment(&rule, &err), STATUS_INVALID);
    assert_non_null(strstr(err.text, "auto, always or never"));
    unsetenv("KVD_GPU_DIRECT");
    assert_int_equal(gpu_direct_from_environment(&rule, &err), STATUS_OK);
    assert_int_equal(rule, GPU_DIRECT_AUTO);
}

static int make_tree(void **state)
{
    (void)state;
    nic_count = 0;
    snprintf(sysfs, sizeof sysfs, "/tmp/kvd-sysfs-XXXXXX");
    return mkdtemp(sysfs) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *where)
{
    (void)about;
    (void)kind;
    (void)where;
    return remove(path);
}

static int remove_tree(void **state)
{
    (void)state;
    return nftw(sysfs, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_tree, remove_tree)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_of_eight_gpus_takes_the_nic_on_its_own_switch),
        TEST(a_gpu_whose_nic_fails_takes_its_neighbours_and_then_is_staged),
        TEST(a_server_on_the_storage_fabric_is_reached_by_staging),
        TEST(one_nic_reaches_only_the_gpus_on_its_switch),
        TEST(a_nic_that_is_not_on_pcie_is_tried),
        TEST(the_environment_overrides_the_rule),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

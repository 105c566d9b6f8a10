/* The limits in made-up trees of cgroups, and the workers that follow from them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "daemon/base/cgroup.h"
#include "daemon/serve/topology.h"

#define GIB (UINT64_C(1) << 30)

#define GROUPS "proc/self/cgroup"
#define MOUNTS "proc/self/mountinfo"
#define V2_MOUNT "30 23 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
#define V1_UNLIMITED "9223372036854771712\n"

struct tree {
    const char *name;
    struct cgroup_limits expected;
    const char *files[12][2];
};

/* clang-format off */
static const struct tree trees[] = {
    {"nothing is mounted", {0, 0}, {{GROUPS, "0::/\n"}}},
    {"v2 in a container", {2500, 4 * GIB}, {
        {GROUPS, "0::/\n"}, {MOUNTS, "1 0 8:1 / / rw - ext4 /dev/sda rw\n" V2_MOUNT},
        {"cg/cpu.max", "250000 100000\n"}, {"cg/memory.max", "4294967296\n"}}},
    {"v2 without limits", {0, 0}, {
        {GROUPS, "0::/a\n"}, {MOUNTS, V2_MOUNT},
        {"cg/a/cpu.max", "max 100000\n"}, {"cg/a/memory.max", "max\n"}}},
    {"v2 with tighter ancestors", {500, GIB}, {
        {GROUPS, "0::/a/b:c/d\n"}, {MOUNTS, V2_MOUNT},
        {"cg/a/cpu.max", "25000 50000\n"}, {"cg/a/memory.max", "8589934592\n"},
        {"cg/a/b:c/memory.max", "1073741824\n"}, {"cg/a/b:c/d/cpu.max", "400000 100000\n"},
        {"cg/a/b:c/d/memory.max", "max\n"}, {"cg/a/other/memory.max", "4096\n"},
        {"memory.max", "4096\n"}}},
    {"v2 from outside the namespace", {0, 0}, {
        {GROUPS, "0::/../other\n"}, {MOUNTS, V2_MOUNT}, {"cg/memory.max", "4096\n"}}},
    {"v1 in a container, below a pod's limit", {3000, 2 * GIB}, {
        {GROUPS, "5:cpuset:/\n4:memory:/pod\\x2d1/box\n3:cpuacct,cpu:/pod\\x2d1/box\n0::/\n"},
        {MOUNTS, "7 1 0:1 / /set ro - cgroup cgroup rw,cpuset\n"
                 "8 1 0:2 /pod\\134x2d1/box /the\\040cpu ro - cgroup cgroup rw,cpuacct,cpu\n"
                 "9 1 0:3 /pod\\134x2d1/box /mem ro master:9 - cgroup cgroup rw,memory\n"},
        {"the cpu/cpu.cfs_quota_us", "300000\n"}, {"the cpu/cpu.cfs_period_us", "100000\n"},
        {"set/cpu.cfs_quota_us", "1000\n"}, {"set/cpu.cfs_period_us", "100000\n"},
        {"mem/memory.limit_in_bytes", V1_UNLIMITED},
        {"mem/memory.stat", "cache 0\nhierarchical_memory_limit 2147483648\nrss 1\n"}}},
    {"v1 beside v2 on a host", {0, GIB}, {
        {GROUPS, "4:memory:/a/b\n1:cpu:/a\n0::/a\n"},
        {MOUNTS, V2_MOUNT "8 1 0:2 / /cpu rw - cgroup cgroup rw,cpu\n"
                          "9 1 0:3 / /mem rw - cgroup cgroup rw,memory\n"},
        {"cpu/a/cpu.cfs_quota_us", "-1\n"}, {"cpu/a/cpu.cfs_period_us", "100000\n"},
        {"mem/a/memory.limit_in_bytes", "1073741824\n"},
        {"mem/a/b/memory.limit_in_bytes", V1_UNLIMITED}}},
    {"a mount of a neighbour", {0, 0}, {
        {GROUPS, "0::/box2\n"}, {MOUNTS, "30 23 0:26 /box /cg rw - cgroup2 none rw\n"},
        {"cg/memory.max", "4096\n"}, {"cg2/memory.max", "4096\n"}}},
    {"lines that are cut short", {0, 0}, {
        {GROUPS, "\n1:cpu\n0::/"}, {MOUNTS, "1 - cgroup2 a b\n1 2 3 / /cg - cgroup2\n\n" V2_MOUNT},
        {"cg/cpu.max", "100000"}, {"cg/memory.max", ""}}},
};
/* clang-format on */

static void write_file(const char *root, const char *name, const char *text)
{
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }

    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
    (void)info, (void)type, (void)walk;
    return remove(path);
}

static void the_tightest_limit_counts(void **state)
{
    (void)state;
    for (const struct tree *tree = trees; tree < trees + COUNT_OF(trees); tree++) {
        char root[] = "/tmp/kvd-cgroup-XXXXXX";

        assert_non_null(mkdtemp(root));
        for (size_t i = 0; tree->files[i][0]; i++)
            write_file(root, tree->files[i][0], tree->files[i][1]);

        struct cgroup_limits found = cgroup_read_limits(root);
        assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
        if (found.millicpus != tree->expected.millicpus || found.memory != tree->expected.memory)
            fail_msg("%s: %ju millicpus and %ju bytes", tree->name, (uintmax_t)found.millicpus,
                     (uintmax_t)found.memory);
    }
}

static void automatic_workers_keep_within_the_quota(void **state)
{
    static const struct {
        uint32_t cpus;
        bool pinned;
        uint64_t millicpus;
        uint32_t workers;
    } examples[] = {
        {96, false, 0, 48},   {96, false, 8000, 4}, {96, false, 3900, 1}, {96, false, 100, 1},
        {4, false, 64000, 2}, {8, true, 0, 8},      {8, true, 2500, 2},   {8, true, 500, 1},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        struct server_config config = {.memory = GIB, .millicpus = examples[i].millicpus};

        for (size_t cpu = 0; examples[i].pinned && cpu < examples[i].cpus; cpu++)
            CPU_SET(cpu, &config.cpus);
        assert_int_equal(topology_count_workers(&config, examples[i].cpus), examples[i].workers);
        config.workers = 7;
        assert_int_equal(topology_count_workers(&config, examples[i].cpus), 7);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tightest_limit_counts),
        cmocka_unit_test(automatic_workers_keep_within_the_quota),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "daemon/base/cgroup.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/bytes.h"

/* For no limit, v1 gives the largest multiple of a page that fits in 63 bits. */
#define LEAST_UNLIMITED (UINT64_C(1) << 62)

enum { LINE_SIZE = 128 };

struct hierarchy {
    const char *type;       /* of its file system */
    const char *controller; /* "" for v2, which has one hierarchy for all */
    void (*read)(const char *directory, struct cgroup_limits *limits);
};

static FILE *open_in(const char *directory, const char *name)
{
    char path[PATH_MAX];

    return snprintf(path, sizeof path, "%s/%s", directory, name) < (int)sizeof path
               ? fopen(path, "re")
               : NULL;
}

/* Gives what follows `key` on the first line that starts with it, or "". */
static const char *read_line(const char *directory, const char *name, const char *key,
                             char line[LINE_SIZE])
{
    FILE *file = open_in(directory, name);
    bool found = false;

    while (file && !found && fgets(line, LINE_SIZE, file))
        found = strncmp(line, key, strlen(key)) == 0;
    if (file)
        fclose(file);
    return found ? line + strlen(key) : "";
}

/* 0 for "max", for "-1", and for any other way to say that there is no limit. */
static uint64_t parse_limit(const char *text)
{
    uint64_t number = strtoull(text, NULL, 10);

    return number < LEAST_UNLIMITED ? number : 0;
}

static uint64_t read_limit(const char *directory, const char *name, const char *key)
{
    char line[LINE_SIZE];

    return parse_limit(read_line(directory, name, key, line));
}

static void tighten(uint64_t *limit, uint64_t other)
{
    if (other != 0 && (*limit == 0 || other < *limit))
        *limit = other;
}

static void take_quota(struct cgroup_limits *limits, uint64_t quota_us, uint64_t period_us)
{
    if (quota_us > 0 && quota_us <= UINT64_MAX / MILLICPUS_PER_CPU && period_us > 0)
        tighten(&limits->millicpus, MAX(quota_us * MILLICPUS_PER_CPU / period_us, 1));
}

static void read_v2(const char *directory, struct cgroup_limits *limits)
{
    char line[LINE_SIZE];
    const char *quota = read_line(directory, "cpu.max", "", line);

    take_quota(limits, parse_limit(quota), parse_limit(quota + strcspn(quota, " ")));
    tighten(&limits->memory, read_limit(directory, "memory.max", ""));
}

static void read_v1_cpu(const char *directory, struct cgroup_limits *limits)
{
    take_quota(limits, read_limit(directory, "cpu.cfs_quota_us", ""),
               read_limit(directory, "cpu.cfs_period_us", ""));
}

/* memory.stat also tells of the ancestors that a container cannot see. */
static void read_v1_memory(const char *directory, struct cgroup_limits *limits)
{
    tighten(&limits->memory, read_limit(directory, "memory.limit_in_bytes", ""));
    tighten(&limits->memory, read_limit(directory, "memory.stat", "hierarchical_memory_limit "));
}

static bool lists(const char *list, const char *word)
{
    for (;; list++) {
        size_t length = strcspn(list, ",");
        if (length == strlen(word) && strncmp(list, word, length) == 0)
            return true;
        list += length;
        if (*list == '\0')
            return false;
    }
}

/* A line of /proc/self/cgroup is ID:CONTROLLERS:PATH. */
static bool find_own_path(const char *root, const struct hierarchy *hierarchy, char own[PATH_MAX])
{
    FILE *file = open_in(root, "proc/self/cgroup");
    char line[PATH_MAX];
    bool found = false;

    while (file && !found && fgets(line, sizeof line, file)) {
        char *rest = line;

        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        found = rest && lists(controllers, hierarchy->controller);
        if (found)
            snprintf(own, PATH_MAX, "%s", strsep(&rest, "\n"));
    }
    if (file)
        fclose(file);
    return found;
}

/* mountinfo writes a blank or a backslash in a path as three octal digits, such as \040. */
static char *unescape(char *path)
{
    char *out = path;

    for (const char *in = path; *in; out++) {
        bool escaped = *in == '\\' && strspn(in + 1, "01234567") >= 3;

        *out = (char)(escaped ? (in[1] - '0') << 6 | (in[2] - '0') << 3 | (in[3] - '0') : *in);
        in += escaped ? 4 : 1;
    }
    *out = '\0';
    return path;
}

struct mount {
    const char *top; /* the cgroup that it shows, which in a container is seldom "/" */
    const char *point;
};

/* A line is "ID PARENT DEVICE TOP POINT ... - TYPE SOURCE OPTIONS". This cuts it into parts. */
static bool parse_mount(char *line, const struct hierarchy *hierarchy, struct mount *mount)
{
    char *tail = strstr(line, " - ");
    char *fields[5];

    if (!tail)
        return false;
    *tail = '\0';
    tail += strlen(" - ");
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        fields[i] = strsep(&line, " ");

    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    if (!fields[4] || !tail || strcmp(type, hierarchy->type) != 0)
        return false;
    *mount = (struct mount){unescape(fields[3]), unescape(fields[4])};
    return !hierarchy->controller[0] || lists(strsep(&tail, "\n"), hierarchy->controller);
}

/* The rest of a cgroup's path after `top`, or NULL if it lies elsewhere. */
static const char *path_below(const char *top, const char *path)
{
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);

    if (strncmp(path, top, length) != 0 || (path[length] != '/' && path[length] != '\0'))
        return NULL;
    /* The path of a process that is outside its cgroup namespace starts like this. */
    return strncmp(path + length, "/..", strlen("/..")) == 0 ? NULL : path + length;
}

static void read_with_ancestors(const char *root, const struct mount *mount, const char *own,
                                const struct hierarchy *hierarchy, struct cgroup_limits *limits)
{
    const char *below = path_below(mount->top, own);
    char path[PATH_MAX];

    if (!below || snprintf(path, sizeof path, "%s%s%s", root, mount->point, below) >= PATH_MAX)
        return;

    char *below_point = path + strlen(path) - strlen(below);
    hierarchy->read(path, limits);
    for (char *slash; (slash = strrchr(below_point, '/'));) {
        *slash = '\0';
        hierarchy->read(path, limits);
    }
}

static void read_hierarchy(const char *root, const struct hierarchy *hierarchy,
                           struct cgroup_limits *limits)
{
    char own[PATH_MAX];
    FILE *file = find_own_path(root, hierarchy, own) ? open_in(root, "proc/self/mountinfo") : NULL;
    char *line = NULL;
    size_t capacity = 0;
    struct mount mount;

    if (!file)
        return;
    while (getline(&line, &capacity, file) > 0) {
        if (parse_mount(line, hierarchy, &mount))
            read_with_ancestors(root, &mount, own, hierarchy, limits);
    }
    free(line);
    fclose(file);
}

struct cgroup_limits cgroup_read_limits(const char *root)
{
    static const struct hierarchy hierarchies[] = {
        {"cgroup2", "", read_v2},
        {"cgroup", "cpu", read_v1_cpu},
        {"cgroup", "memory", read_v1_memory},
    };
    struct cgroup_limits limits = {0};

    for (size_t i = 0; i < COUNT_OF(hierarchies); i++)
        read_hierarchy(root, &hierarchies[i], &limits);
    return limits;
}

#include "proto/link/verbs/device.h"

#include <dirent.h>
#include <linux/capability.h>
#include <net/if.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "proto/base/bytes.h"
#include "proto/link/verbs/gid.h"

/* At or below this limit libibverbs prints a warning, and nothing of ours would fit. */
enum { HOPELESS_MEMLOCK = 32 << 10 };

/* A rootless container has the capability too, but the kernel honours it only outside. */
static bool is_in_user_namespace(void)
{
    static const ino_t first_namespace = 0xeffffffd;
    struct stat file;

    return stat("/proc/self/ns/user", &file) == 0 && file.st_ino != first_namespace;
}

static bool may_lock_anything(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct data[_LINUX_CAPABILITY_U32S_3] = {0};

    return syscall(SYS_capget, &header, data) == 0 && !is_in_user_namespace() &&
           (data[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

size_t device_memlock_limit(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ||
        may_lock_anything())
        return SIZE_MAX;
    return limit.rlim_cur;
}

uint32_t device_affordable_bytes(uint32_t most, uint32_t least, size_t share)
{
    size_t allowed = device_memlock_limit() / share;

    while (most > allowed && most > least)
        most /= 2;
    return most;
}

static bool has_entry(const char *path, const char *prefix)
{
    DIR *directory = opendir(path);
    struct dirent *entry;
    bool found = false;

    if (!directory)
        return false;
    while (!found && (entry = readdir(directory)))
        found = entry->d_name[0] != '.' && strncmp(entry->d_name, prefix, strlen(prefix)) == 0;
    closedir(directory);
    return found;
}

static void make_fork_safe(void)
{
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
        ibv_fork_init();
}

enum status device_check_host(struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (!has_entry("/sys/class/infiniband", ""))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "this host has no RDMA device; load its driver, or make a software one with "
                    "`sudo rdma link add rxe0 type rxe netdev INTERFACE`");
    if (!has_entry("/sys/class/infiniband_verbs", "uverbs"))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the kernel does not offer its RDMA device to programs; run `sudo modprobe "
                    "ib_uverbs`");
    if (device_memlock_limit() <= HOPELESS_MEMLOCK)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the memlock limit of %zu bytes is too low for RDMA; raise `ulimit -l` or "
                    "LimitMEMLOCK to 8 MiB or more",
                    device_memlock_limit());
    pthread_once(&once, make_fork_safe);
    return STATUS_OK;
}

static const char *state_name(enum ibv_port_state state)
{
    switch (state) {
    case IBV_PORT_ACTIVE:
        return "active";
    case IBV_PORT_INIT:
        return "initializing";
    case IBV_PORT_ARMED:
        return "armed";
    default:
        return "down";
    }
}

static void probe_types(const struct port *port, struct port_report *report)
{
    struct ibv_pd *pd = ibv_alloc_pd(port->context);

    if (!pd) {
        verbs_fail(&report->problem, "make a protection domain");
        return;
    }
    report->has_rc = port_has_type(pd, IBV_QPT_RC);
    report->has_uc = port_has_type(pd, IBV_QPT_UC);
    report->has_ud = port_has_type(pd, IBV_QPT_UD);
    ibv_dealloc_pd(pd);
    if (!report->has_rc || !report->has_ud)
        error_set(&report->problem, STATUS_UNSUPPORTED,
                  "%s makes no %s queue pair, which kvd needs; use tcp://", report->device,
                  report->has_rc ? "UD" : "RC");
}

struct port_survey {
    struct port_report *reports;
    size_t count;
};

static bool report_on(void *state, const char *device, const struct port *port,
                      const struct error *problem)
{
    struct port_survey *survey = state;
    struct port_report *report = &survey->reports[survey->count++];

    *report = (struct port_report){
        .port = port->number,
        .problem = *problem,
        .active = port->state == IBV_PORT_ACTIVE,
        .state = state_name(port->state),
        .link_layer = port->ethernet ? "Ethernet" : "InfiniBand",
        .mtu = port->place.mtu,
        .lid = port->place.lid,
        .gid_index = port->gid_index,
        .gid_reason = port->gid_reason ? port->gid_reason : "",
    };
    snprintf(report->device, sizeof report->device, "%s", device);
    if (port->gid_reason)
        gid_format(report->gid, port->place.gid);
    if (port->interface)
        if_indextoname(port->interface, report->interface);
    if (port->context)
        probe_types(port, report);
    return survey->count < DEVICE_MAX_PORTS;
}

enum status device_survey(const struct port_wish *wish,
                          struct port_report reports[DEVICE_MAX_PORTS], size_t *count,
                          struct error *err)
{
    struct port_survey survey = {.reports = reports};
    enum status status = port_visit_all(wish, report_on, &survey, err);

    *count = survey.count;
    return status;
}

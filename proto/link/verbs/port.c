#include "proto/link/verbs/port.h"

#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <stdio.h>
#include <unistd.h>

#include "proto/base/bytes.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/link/verbs/gid.h"

enum { HOP_LIMIT = 64, PKEY_FULL_MEMBER = 0x8000 };

enum status verbs_fail(struct error *err, const char *what)
{
    int cause = errno;
    size_t limit = device_memlock_limit();
    char text[UNITS_TEXT_SIZE];

    errno = cause;
    if (cause == ENOMEM && limit != SIZE_MAX)
        return FAIL(err, STATUS_LIMIT,
                    "cannot %s within the memlock limit of %s; raise `ulimit -l` or LimitMEMLOCK",
                    what, units_format_bytes(text, limit));
    if (cause == EMFILE)
        return FAIL(err, STATUS_LIMIT, "cannot %s: %m; raise `ulimit -n` or LimitNOFILE", what);
    return FAIL(err, cause == ENOMEM ? STATUS_NO_MEMORY : STATUS_SYSTEM,
                "cannot %s: %m; run `kvctl doctor`", what);
}

static enum status cannot_open(const struct ibv_device *device, struct error *err)
{
    char node[sizeof "/dev/infiniband/" + sizeof device->dev_name];
    int cause = errno;

    snprintf(node, sizeof node, "/dev/infiniband/%s", device->dev_name);
    if (access(node, R_OK | W_OK) == 0) {
        errno = cause;
        return verbs_fail(err, "open the RDMA device");
    }
    if (errno == ENOENT)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "cannot open %s: %s is missing; in a container, pass the device in with "
                    "`--device %s`",
                    device->name, node, node);
    return FAIL(err, STATUS_UNSUPPORTED,
                "cannot open %s: %s: %m; run `sudo chmod 666 %s`, as the rdma-core package's udev "
                "rules do",
                device->name, node, node);
}

static enum status open_device(struct ibv_device *device, struct ibv_context **context,
                               struct error *err)
{
    if (device->transport_type != IBV_TRANSPORT_IB)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "%s is neither InfiniBand nor RoCE, and lacks the queue pairs that kvd needs; "
                    "use tcp://",
                    device->name);
    *context = ibv_open_device(device);
    if (!*context)
        return cannot_open(device, err);
    fcntl((*context)->async_fd, F_SETFL, O_NONBLOCK);
    return STATUS_OK;
}

static enum status list_devices(struct ibv_device ***devices, struct error *err)
{
    enum status status = device_check_host(err);

    if (status != STATUS_OK)
        return status;
    *devices = ibv_get_device_list(NULL);
    if (!*devices)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "cannot list the RDMA devices: %m; run `sudo modprobe ib_uverbs`");
    if (**devices)
        return STATUS_OK;
    ibv_free_device_list(*devices);
    return FAIL(err, STATUS_UNSUPPORTED,
                "the kernel has an RDMA device, but libibverbs finds none; run `sudo apt-get "
                "install ibverbs-providers`, and see that /dev/infiniband is there");
}

static enum status no_such_device(const char *name, struct ibv_device **devices, struct error *err)
{
    char names[ERROR_TEXT_SIZE / 2] = "";

    for (size_t used = 0; *devices && used < sizeof names; devices++)
        used += (size_t)snprintf(names + used, sizeof names - used, " %s", (*devices)->name);
    return FAIL(err, STATUS_UNSUPPORTED, "there is no RDMA device \"%s\"; this host has:%s",
                ESCAPED(name), names);
}

/* Copies the next name of a list, and steps over it. False at the end. */
static bool next_name(const char **list, char name[DEVICE_NAME_SIZE])
{
    static const char separators[] = ", \t";
    const char *start = *list + strspn(*list, separators);
    size_t size = strcspn(start, separators);

    snprintf(name, DEVICE_NAME_SIZE, "%.*s", (int)size, start);
    *list = start + size;
    return size > 0;
}

bool device_is_listed(const char *list, const char *device)
{
    char name[DEVICE_NAME_SIZE];
    bool listed = !list;

    while (!listed && next_name(&list, name))
        listed = strcmp(name, device) == 0;
    return listed;
}

static struct ibv_device *find_device(struct ibv_device **devices, const char *name)
{
    while (*devices && strcmp((*devices)->name, name) != 0)
        devices++;
    return *devices;
}

enum status port_list_devices(const char *list, struct device_names *names, struct error *err)
{
    struct ibv_device **devices;
    char name[DEVICE_NAME_SIZE];
    enum status status = list_devices(&devices, err);

    if (status != STATUS_OK)
        return status;
    for (const char *rest = list ? list : ""; status == STATUS_OK && next_name(&rest, name);) {
        if (!find_device(devices, name))
            status = no_such_device(name, devices, err);
    }
    names->count = 0;
    for (size_t i = 0; devices[i] && names->count < DEVICE_MAX_PORTS; i++) {
        if (device_is_listed(list, devices[i]->name))
            snprintf(names->items[names->count++], DEVICE_NAME_SIZE, "%s", devices[i]->name);
    }
    if (status == STATUS_OK && names->count == 0)
        status = no_such_device(list ? list : "", devices, err);
    ibv_free_device_list(devices);
    return status;
}

enum status port_open_device(const char *name, struct ibv_context **context, struct error *err)
{
    struct ibv_device **devices;
    enum status status = list_devices(&devices, err);

    if (status != STATUS_OK)
        return status;
    struct ibv_device *device = find_device(devices, name);
    status = device ? open_device(device, context, err) : no_such_device(name, devices, err);
    ibv_free_device_list(devices);
    return status;
}

static enum status port_is_down(const struct port *port, struct error *err)
{
    const char *remedy = "check its cable and its switch";
    char interface[IF_NAMESIZE];

    if (port->ethernet)
        return FAIL(err, STATUS_UNAVAILABLE,
                    "%s port %u is down; check its cable, and run `sudo ip link set %s up`",
                    port_device(port), port->number,
                    if_indextoname(port->interface, interface) ? interface : "INTERFACE");
    if (port->state == IBV_PORT_INIT)
        remedy = "no subnet manager has set it up: run `sudo systemctl start opensm` on one host";
    return FAIL(err, STATUS_UNAVAILABLE, "%s port %u is down; %s", port_device(port), port->number,
                remedy);
}

enum status port_inspect(struct ibv_context *context, uint8_t number, const struct port_wish *wish,
                         struct port *port, struct error *err)
{
    struct ibv_device_attr device;
    struct ibv_port_attr attr;

    *port = (struct port){.context = context, .number = number};
    if ((errno = ibv_query_device(context, &device)) ||
        (errno = ibv_query_port(context, number, &attr)))
        return verbs_fail(err, "query the RDMA port");
    port->state = attr.state;
    port->ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->needs_grh = port->ethernet || (attr.flags & IBV_QPF_GRH_REQUIRED);
    port->pkeys = attr.pkey_tbl_len;
    port->max_queue = (uint32_t)MIN(device.max_qp_wr, device.max_cqe);
    port->max_message = attr.max_msg_sz;
    port->max_reads_out = (uint8_t)MIN(device.max_qp_init_rd_atom, UINT8_MAX);
    port->max_reads_in = (uint8_t)MIN(device.max_qp_rd_atom, UINT8_MAX);
    port->place.lid = attr.lid;
    port->place.mtu = (uint16_t)(128U << attr.active_mtu);

    uint32_t entries = (uint32_t)attr.gid_tbl_len * device.phys_port_cnt;
    enum status status = gid_choose(port, entries, wish, err);

    return attr.state == IBV_PORT_ACTIVE ? status : port_is_down(port, err);
}

bool port_has_type(struct ibv_pd *pd, enum ibv_qp_type type)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 2, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = type,
    };

    if (!cq)
        return false;
    struct ibv_qp *qp = ibv_create_qp(pd, &attr);

    if (qp)
        ibv_destroy_qp(qp);
    ibv_destroy_cq(cq);
    return qp != NULL;
}

enum status port_find_pkey(const struct port *port, uint16_t *pkey, uint16_t *index,
                           struct error *err)
{
    bool found = false;

    for (uint16_t i = 0; i < port->pkeys; i++) {
        __be16 raw;

        if (ibv_query_pkey(port->context, port->number, i, &raw) != 0)
            break;
        uint16_t entry = be16toh(raw);

        if (*pkey == 0)
            *pkey = entry;
        if ((entry | PKEY_FULL_MEMBER) != (*pkey | PKEY_FULL_MEMBER))
            continue;
        found = true;
        *index = i;
        /* A table may hold both kinds of membership, and two limited members cannot talk. */
        if (entry & PKEY_FULL_MEMBER)
            break;
    }
    if (found)
        return STATUS_OK;
    return FAIL(err, STATUS_UNSUPPORTED,
                "%s port %u is not in partition 0x%04x; add it in the subnet manager, or change "
                "rdma.pkey",
                port_device(port), port->number, *pkey);
}

struct path port_path(const struct port *port, const struct place *peer,
                      const struct fabric *fabric, uint16_t pkey_index)
{
    struct path path = {
        .address = {.dlid = peer->lid, .sl = fabric->service_level, .port_num = port->number},
        .mtu = MIN(port->place.mtu, peer->mtu),
        .pkey_index = pkey_index,
    };
    struct ibv_global_route *route = &path.address.grh;

    /* On InfiniBand the traffic class travels only in the global header. */
    if (port->needs_grh || fabric->traffic_class != 0 ||
        memcmp(port->place.gid, peer->gid, SUBNET_PREFIX_SIZE) != 0) {
        path.address.is_global = 1;
        memcpy(route->dgid.raw, peer->gid, sizeof peer->gid);
        route->sgid_index = (uint8_t)port->gid_index;
        route->hop_limit = HOP_LIMIT;
        route->traffic_class = fabric->traffic_class;
    }
    return path;
}

struct port_walk {
    const struct port_wish *wish;
    port_visitor *visit;
    void *state;
    bool found;
    bool going;
};

static void visit_device(struct port_walk *walk, const char *device)
{
    struct ibv_device_attr attr = {0};
    struct ibv_context *context;
    struct error problem;
    struct port port = {0};

    if (port_open_device(device, &context, &problem) != STATUS_OK) {
        walk->found = true;
        walk->going = walk->visit(walk->state, device, &port, &problem);
        return;
    }
    ibv_query_device(context, &attr);
    for (unsigned number = 1; number <= attr.phys_port_cnt && walk->going; number++) {
        if (walk->wish->port && walk->wish->port != number)
            continue;
        problem.text[0] = '\0';
        problem.status = port_inspect(context, (uint8_t)number, walk->wish, &port, &problem);
        walk->found = true;
        walk->going = walk->visit(walk->state, device, &port, &problem);
    }
    ibv_close_device(context);
}

enum status port_visit_all(const struct port_wish *wish, port_visitor *visit, void *state,
                           struct error *err)
{
    struct port_walk walk = {.wish = wish, .visit = visit, .state = state, .going = true};
    struct device_names names;

    if (port_list_devices(wish->device, &names, err) != STATUS_OK)
        return err->status;
    for (uint32_t i = 0; i < names.count && walk.going; i++)
        visit_device(&walk, names.items[i]);
    if (walk.found)
        return STATUS_OK;
    return FAIL(err, STATUS_UNSUPPORTED,
                "%s has no port %u; leave rdma.port out, or pick one that `rdma link` lists",
                wish->device ? wish->device : "this host's RDMA", wish->port);
}

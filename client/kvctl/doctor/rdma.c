/* RDMA devices: their files, ports, MTUs and GIDs. */
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/kvctl/doctor/doctor.h"
#include "proto/base/text.h"
#include "proto/link/verbs/device.h"

#define MANAGER_FILE "/dev/infiniband/rdma_cm"

enum { LARGEST_MTU = 4096 };

static const char *chosen_device(void)
{
    const char *name = getenv("KVD_RDMA_DEVICE");

    return name && name[0] ? name : NULL;
}

enum verdict doctor_rdma_gravity(const struct doctor *doctor)
{
    enum transport transport = doctor->address.transport;

    if (transport == TRANSPORT_RDMA)
        return VERDICT_FAILURE;
    if (!doctor->has_rdma_device && !chosen_device())
        return VERDICT_NOTE;
    return doctor->address_given && transport != TRANSPORT_ANY ? VERDICT_WARNING : VERDICT_FAILURE;
}

static bool kernel_has_device(void)
{
    glob_t found;
    bool has = glob("/sys/class/infiniband/*", 0, NULL, &found) == 0;

    globfree(&found);
    return has;
}

static bool check_device_file(struct doctor *doctor, const char *path, const char *module)
{
    if (access(path, R_OK | W_OK) == 0)
        return true;
    if (access(path, F_OK) != 0)
        finding(doctor, doctor_rdma_gravity(doctor), "permissions",
                "%s is missing; sudo modprobe %s (a container needs --device /dev/infiniband)",
                path, module);
    else
        finding(doctor, doctor_rdma_gravity(doctor), "permissions",
                "this user may not open %s; sudo chmod a+rw %s (the udev rules of the package "
                "rdma-core do so at each boot)",
                path, path);
    return false;
}

static void check_permissions(struct doctor *doctor)
{
    bool allowed = check_device_file(doctor, MANAGER_FILE, "rdma_ucm");
    glob_t files;

    /* With no match this yields the pattern, which is then reported as missing. */
    glob("/dev/infiniband/uverbs*", GLOB_NOCHECK, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++)
        allowed &= check_device_file(doctor, files.gl_pathv[i], "ib_uverbs");
    globfree(&files);
    if (allowed)
        finding(doctor, VERDICT_OK, "permissions", "this user may open /dev/infiniband/*");
}

static void describe_port(struct doctor *doctor, const struct port_report *port)
{
    finding(doctor, VERDICT_OK, "rdma port", "%s port %u is %s: %s, MTU %u, requests by %s",
            port->device, port->port, port->state, port->link_layer, port->mtu,
            port->has_uc ? "UC" : "RC");
    finding(doctor, VERDICT_OK, "gid", "%s index %u, %s%s%s: %s", port->device, port->gid_index,
            port->gid, port->interface[0] ? " on " : "", ESCAPED(port->interface),
            port->gid_reason);
    if (port->mtu < LARGEST_MTU && port->interface[0] && strcmp(port->link_layer, "Ethernet") == 0)
        finding(doctor, VERDICT_NOTE, "mtu",
                "frames on %s hold %u bytes, and could hold %d; if every host and switch allows "
                "it: sudo ip link set %s mtu 9000",
                port->device, port->mtu, LARGEST_MTU, ESCAPED(port->interface));
}

static void check_ports(struct doctor *doctor, const struct port_report *ports, size_t count)
{
    for (size_t i = 0; i < count; i++)
        doctor->has_usable_port |= ports[i].problem.status == STATUS_OK;
    for (const struct port_report *port = ports; port < ports + count; port++) {
        /* Spare ports are common, and some kinds of device are meant to use TCP. */
        bool other_kind = port->active && !(port->has_rc && port->has_ud) &&
                          port->problem.status == STATUS_UNSUPPORTED;
        bool harmless =
            doctor->has_usable_port || (other_kind && doctor->address.transport != TRANSPORT_RDMA);

        if (port->problem.status == STATUS_OK)
            describe_port(doctor, port);
        else
            finding(doctor, harmless ? VERDICT_WARNING : doctor_rdma_gravity(doctor), "rdma port",
                    "%s", port->problem.text);
    }
}

void doctor_check_rdma(struct doctor *doctor)
{
    struct port_wish wish = {.device = chosen_device()};
    struct sockaddr_storage source;
    struct error err;

    doctor->has_rdma_device = kernel_has_device();
    if (doctor->has_rdma_device) {
        check_permissions(doctor);
        if (doctor->address.endpoint.host[0] && endpoint_source(&doctor->address.endpoint, &source))
            wish.address = &source;
    }
    if (device_check_host(&err) == STATUS_OK &&
        device_survey(&wish, doctor->ports, &doctor->port_count, &err) == STATUS_OK)
        check_ports(doctor, doctor->ports, doctor->port_count);
    else if (doctor_rdma_gravity(doctor) == VERDICT_NOTE)
        finding(doctor, VERDICT_NOTE, "rdma", "shared memory and TCP will be used: %s", err.text);
    else
        finding(doctor, doctor_rdma_gravity(doctor), "rdma", "%s", err.text);
}

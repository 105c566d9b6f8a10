/* Which NICs would carry each GPU's memory, and a real transfer through each of those. */
#include <stdio.h>

#include "client/kvctl/doctor/doctor.h"
#include "proto/base/clock.h"
#include "proto/link/verbs/pinned.h"
#include "proto/link/verbs/queue_pair.h"

enum { PROBE_SIZE = 64 << 10, REMOTE_ACCESS = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

#define PATIENCE_NS (10 * NS_PER_S)

/* A queue pair that is connected to itself, between host memory and a GPU's. */
struct loopback {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct queue_pair queue;
    struct pinned host; /* what is sent, then room for it to come back */
    struct region device;
    struct ibv_mr *device_mr;
    const char *route;
};

static enum status connect_loopback(struct loopback *loop, const struct port_report *report,
                                    struct error *err)
{
    static const struct qp_terms terms = {.access = REMOTE_ACCESS,
                                          .timeout = QP_PATIENT_TIMEOUT,
                                          .reads_out = 1,
                                          .reads_in = 1,
                                          .must_give_up = true};
    struct port port;

    if (port_open_device(report->device, &loop->context, err) != STATUS_OK ||
        port_inspect(loop->context, report->port, &(struct port_wish){0}, &port, err) !=
            STATUS_OK ||
        cq_open(loop->context, 2, NULL, NULL, &loop->cq, err) != STATUS_OK)
        return err->status;
    loop->pd = ibv_alloc_pd(loop->context);
    if (!loop->pd)
        return verbs_fail(err, "make a protection domain");

    struct qp_shape shape = {.type = IBV_QPT_RC, .send_cq = loop->cq, .receive_cq = loop->cq};
    struct path path = port_path(&port, &port.place, &(struct fabric){0}, 0);
    if (qp_open(&loop->queue, loop->pd, &shape, err) != STATUS_OK)
        return err->status;
    return qp_connect(&loop->queue, &path, &loop->queue.end, &terms, err);
}

static void close_loopback(struct loopback *loop)
{
    qp_close(&loop->queue);
    if (loop->device_mr)
        ibv_dereg_mr(loop->device_mr);
    if (loop->device.address)
        gpu_free(loop->device.gpu, loop->device.address);
    pinned_close(&loop->host, false);
    if (loop->cq)
        ibv_destroy_cq(loop->cq);
    if (loop->pd)
        ibv_dealloc_pd(loop->pd);
    if (loop->context)
        ibv_close_device(loop->context);
}

static enum status transfer(struct loopback *loop, enum ibv_wr_opcode opcode, size_t offset,
                            struct error *err)
{
    struct ibv_sge piece = pinned_piece(&loop->host, offset, PROBE_SIZE);
    struct ibv_send_wr request = {.sg_list = &piece,
                                  .num_sge = 1,
                                  .opcode = opcode,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .wr.rdma = {loop->device.address, loop->device_mr->rkey}};
    struct ibv_wc completion = {.status = IBV_WC_RESP_TIMEOUT_ERR};
    struct ibv_send_wr *bad;
    uint64_t until_ns = clock_now_ns() + PATIENCE_NS;

    if (ibv_post_send(loop->queue.qp, &request, &bad) != 0)
        return qp_failure(IBV_WC_GENERAL_ERR, err);
    while (ibv_poll_cq(loop->cq, 1, &completion) == 0 && clock_now_ns() < until_ns)
        nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
    return completion.status == IBV_WC_SUCCESS ? STATUS_OK : qp_failure(completion.status, err);
}

static enum status there_and_back(struct loopback *loop, const struct port_report *report,
                                  struct error *err)
{
    if (connect_loopback(loop, report, err) != STATUS_OK ||
        pinned_open(&loop->host, loop->pd, (size_t)2 * PROBE_SIZE, "pin a buffer", err) ||
        gpu_alloc(loop->device.gpu, PROBE_SIZE, &loop->device.address, err) != STATUS_OK ||
        pinned_register(loop->pd, &loop->device, REMOTE_ACCESS, &loop->device_mr, &loop->route,
                        err))
        return err->status;
    for (size_t i = 0; i < PROBE_SIZE; i++)
        *pinned_at(&loop->host, i) = (uint8_t)(i + i / UINT8_MAX);
    if (transfer(loop, IBV_WR_RDMA_WRITE, 0, err) != STATUS_OK ||
        transfer(loop, IBV_WR_RDMA_READ, PROBE_SIZE, err) != STATUS_OK)
        return err->status;
    if (memcmp(pinned_at(&loop->host, 0), pinned_at(&loop->host, PROBE_SIZE), PROBE_SIZE) != 0)
        return FAIL(err, STATUS_SYSTEM, "the bytes came back changed");
    return STATUS_OK;
}

static void try_pair(struct doctor *doctor, struct gpu *gpu, const struct port_report *port)
{
    struct loopback loop = {.device = {.size = PROBE_SIZE, .fd = -1, .gpu = gpu}};
    struct error err;

    if (there_and_back(&loop, port, &err) == STATUS_OK)
        finding(doctor, VERDICT_OK, "gpu and nic",
                "%s wrote to GPU %d and read it back, through %s", port->device, gpu_ordinal(gpu),
                loop.route);
    else if (!loop.device_mr)
        finding(doctor, VERDICT_WARNING, "gpu and nic", "GPU %d will be staged on %s: %s",
                gpu_ordinal(gpu), port->device, err.text);
    else
        finding(doctor, VERDICT_FAILURE, "gpu and nic",
                "%s takes the memory of GPU %d, but a transfer fails (%s); turn off ACS on their "
                "PCIe switch and boot with iommu=pt, or set KVD_GPU_DIRECT and gpu.direct to never",
                port->device, gpu_ordinal(gpu), err.text);
    close_loopback(&loop);
}

/* One row of the table. A star marks each NIC that would be used. */
static void print_row(struct doctor *doctor, int ordinal, const uint32_t *distances,
                      uint32_t usable, uint32_t chosen)
{
    char row[2 * ERROR_TEXT_SIZE] = "";
    size_t used = 0;

    EACH_BIT (i, usable) {
        if (used < sizeof row)
            used += (size_t)snprintf(row + used, sizeof row - used, " %s:%c%-7s",
                                     doctor->ports[i].device, chosen >> i & 1 ? '*' : ' ',
                                     pcie_distance_name(distances[i]));
    }
    finding(doctor, VERDICT_OK, "gpu and nic", "GPU %d%s", ordinal, row);
}

void doctor_check_gpu_nics(struct doctor *doctor, struct gpu *gpu, const char *pci_address)
{
    struct pcie_place place = pcie_find_gpu(PCIE_SYSFS, pci_address);
    uint32_t distances[DEVICE_MAX_PORTS];
    uint32_t usable = 0;
    enum gpu_direct rule;
    struct error err;

    if (gpu_direct_from_environment(&rule, &err) != STATUS_OK) {
        finding(doctor, VERDICT_FAILURE, "gpu and nic", "%s", err.text);
        return;
    }
    for (size_t i = 0; i < doctor->port_count; i++) {
        struct pcie_place nic = pcie_find_nic(PCIE_SYSFS, doctor->ports[i].device);
        distances[i] = pcie_distance(&nic, &place);
        usable |= (uint32_t)(doctor->ports[i].problem.status == STATUS_OK) << i;
    }
    uint32_t chosen = pcie_choose(distances, usable, rule);
    print_row(doctor, gpu_ordinal(gpu), distances, usable, chosen);
    if (chosen == 0 && rule == GPU_DIRECT_AUTO)
        finding(doctor, VERDICT_NOTE, "gpu and nic",
                "GPU %d shares a PCIe switch with no NIC, so it is staged; if a virtual machine "
                "hides its switches, set KVD_GPU_DIRECT and gpu.direct to always",
                gpu_ordinal(gpu));
    EACH_BIT (i, gpu_route(gpu, NULL) == GPU_ROUTE_STAGING ? 0 : chosen)
        try_pair(doctor, gpu, &doctor->ports[i]);
}

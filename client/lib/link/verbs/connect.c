/* Makes a link as far as its control channel, and undoes all of it. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "client/lib/link/verbs/private.h"
#include "proto/base/clock.h"
#include "proto/link/verbs/gid.h"

enum { CONTROL_RECEIVES = 56 }; /* with the slots to send from, four pages */

#define GOODBYE_PATIENCE_NS (2 * NS_PER_MS)

enum status verbs_create(struct verbs_link **out, struct error *err)
{
    struct verbs_link *link = calloc(1, sizeof *link);

    if (!link)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a link");
    link->link.ops = &verbs_ops;
    link->link.reply_bytes = WIRE_MAX_REPLY_RING;
    link->link.fd = epoll_create1(EPOLL_CLOEXEC);
    link->requests.counters = &link->link.counters;
    if (link->link.fd < 0) {
        enum status status = verbs_fail(err, "create an epoll descriptor");

        free(link);
        return status;
    }
    *out = link;
    return STATUS_OK;
}

enum status verbs_prepare(struct verbs_link *link, const char *device, uint8_t port,
                          const struct sockaddr_storage *local, struct offer *offer,
                          struct error *err)
{
    struct port_wish wish = {.address = local};

    if (port_open_device(device, &link->context, err) != STATUS_OK ||
        port_inspect(link->context, port, &wish, &link->port, err) != STATUS_OK ||
        cq_open_events(link->context, &link->events, err) != STATUS_OK)
        return err->status;
    link->pd = ibv_alloc_pd(link->context);
    if (!link->pd)
        return verbs_fail(err, "make a protection domain");
    if (channel_open(&link->channel, link->pd, CONTROL_RECEIVES, link->events, NULL, err))
        return err->status;
    *offer = (struct offer){.place = link->port.place, .control = link->channel.queue.end};
    return STATUS_OK;
}

enum status verbs_find_path(struct verbs_link *link, const struct place *server,
                            const struct fabric *fabric, struct error *err)
{
    struct sockaddr_storage local = gid_to_address(link->port.place.gid);
    struct port_wish wish = {.address = &local,
                             .roce_v1 = server->gid_type == IBV_GID_TYPE_ROCE_V1};
    uint16_t pkey = fabric->pkey;
    uint16_t index;

    if (server->gid_type != link->port.place.gid_type &&
        port_inspect(link->context, link->port.number, &wish, &link->port, err) != STATUS_OK)
        return err->status;
    if (server->gid_type != link->port.place.gid_type)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the server's GID is of a kind that %s lacks; choose another with its "
                    "rdma.gid_index",
                    port_device(&link->port));
    if (port_find_pkey(&link->port, &pkey, &index, err) != STATUS_OK)
        return err->status;
    link->path = port_path(&link->port, server, fabric, index);
    return STATUS_OK;
}

static bool watch(struct verbs_link *link, int fd)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};

    return epoll_ctl(link->link.fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

enum status verbs_connect(struct verbs_link *link, const struct answer *answer, struct error *err)
{
    if (answer->refusal.status != STATUS_OK)
        return FAIL(err, answer->refusal.status, "at the server: %s", answer->refusal.text);
    if (verbs_find_path(link, &answer->place, &answer->fabric, err) != STATUS_OK ||
        channel_connect(&link->channel, &link->path, &answer->control, err) != STATUS_OK)
        return err->status;
    link->request_kinds = answer->request_kinds;
    link->connected = true;
    if (!watch(link, link->events->fd) || !watch(link, link->context->async_fd) ||
        (link->manager && !watch(link, link->manager->fd)))
        return verbs_fail(err, "watch the device's descriptors");
    return STATUS_OK;
}

/* Without librdmacm only this, or else a keepalive, tells the server that we have gone. */
static void say_goodbye(struct verbs_link *link)
{
    uint64_t until_ns = clock_now_ns() + GOODBYE_PATIENCE_NS;
    struct bytes message;
    struct error err;
    enum status status =
        verbs_send_message(link, &(struct verbs_message){.type = VERBS_GOODBYE}, &err);

    while (!link->manager && (status == STATUS_OK || status == STATUS_AGAIN) &&
           !channel_is_drained(&link->channel) && clock_now_ns() < until_ns)
        status = channel_receive(&link->channel, &message, &err);
}

static void close_memory(struct verbs_link *link, bool forked)
{
    mailbox_close(&link->mailbox, forked);
    channel_close(&link->channel, forked);
    for (uint32_t i = 0; link->lanes && i < link->workers; i++) {
        pinned_close(&link->lanes[i].requests, forked);
        region_unmap(&link->lanes[i].reply_memory);
    }
    free(link->lanes);
    spool_free(&link->inbox);
}

static void close_own(struct verbs_link *link)
{
    if (link->connected && link->failure.status == STATUS_OK)
        say_goodbye(link);
    verbs_close_bulk(&link->bulk);
    requests_close(&link->requests);
    close_memory(link, false);
    if (link->server)
        ibv_destroy_ah(link->server);
    if (link->pd)
        ibv_dealloc_pd(link->pd);
    if (link->events)
        ibv_destroy_comp_channel(link->events);
    if (link->context)
        ibv_close_device(link->context);
    if (link->id)
        rdma_destroy_id(link->id);
    if (link->manager)
        rdma_destroy_event_channel(link->manager);
}

/* Any verbs call would act on the parent's objects, so the libraries' own records stay. */
static void close_inherited(struct verbs_link *link)
{
    close_memory(link, true);
    close(link->events->fd);
    close(link->context->async_fd);
    close(link->context->cmd_fd);
    if (link->manager)
        close(link->manager->fd);
}

void verbs_close(struct link *base, bool forked)
{
    struct verbs_link *link = verbs_link_of(base);

    if (forked)
        close_inherited(link);
    else
        close_own(link);
    close(base->fd);
    free(link);
}

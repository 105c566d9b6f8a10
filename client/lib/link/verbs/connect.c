/* Makes a link, starts it, and undoes all of that. */
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "client/lib/link/verbs/private.h"

#define GOODBYE_PATIENCE_NS (2 * NS_PER_MS)
#define SPARE_PATIENCE_NS (100 * NS_PER_MS)

enum status verbs_create(struct verbs_link **out, struct error *err)
{
    struct verbs_link *link = calloc(1, sizeof *link);

    if (!link)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a link");
    link->link.ops = &verbs_ops;
    link->link.reply_bytes = WIRE_MAX_REPLY_RING;
    link->link.fd = epoll_create1(EPOLL_CLOEXEC);
    link->preferred_port = NO_PORT;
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
    struct port_pair *met = &link->met;

    if (host_device_open(device, &met->device, err) != STATUS_OK ||
        port_pair_begin(met, met->device, port, local, err) != STATUS_OK ||
        way_open(link, &link->way, met, false, err) != STATUS_OK)
        return err->status;
    *offer = (struct offer){.place = met->port.place, .control = link->way.channel.queue.end};
    return STATUS_OK;
}

enum status verbs_connect(struct verbs_link *link, const struct answer *answer, struct error *err)
{
    if (answer->refusal.status != STATUS_OK)
        return FAIL(err, answer->refusal.status, "at the server: %s", answer->refusal.text);
    if (port_pair_finish(&link->met, &answer->place, &answer->fabric, err) != STATUS_OK ||
        channel_connect(&link->way.channel, &link->met.path, &answer->control, err) != STATUS_OK)
        return err->status;
    link->way.ports = link->met;
    link->request_kinds = answer->request_kinds;
    link->connected = true;
    return link->manager ? verbs_watch(link, link->manager->fd, err) : STATUS_OK;
}

/* Until the server offers its ports, the only pair is the one on which we have met. */
static enum status survey(struct verbs_link *link, const struct dial *dial, struct error *err)
{
    struct pairs *pairs = &link->pairs;
    struct error problem;

    /* Meeting by name has surveyed the ports already. */
    if (pairs->local_count == 0 &&
        local_ports_survey(pairs, dial->rdma_device, &problem, err) != STATUS_OK)
        return err->status;
    link->met.index.local = local_ports_include(pairs, link->met.device, link->met.port.number);
    link->way.ports.index = link->met.index;
    pair_at(pairs, link->met.index)->merit = PAIR_MET;
    for (uint32_t i = 0; i < pairs->local_count; i++) {
        if (verbs_watch(link, pairs->locals[i].device->context->async_fd, err) != STATUS_OK)
            return err->status;
    }
    return STATUS_OK;
}

/*
 * Waits briefly for the spare way. A handle makes progress only during its calls, so if the network
 * failed before the next call, the session would have no spare to move to.
 */
static void await_spare(struct verbs_link *link, const struct dial *dial)
{
    uint64_t until_ns = MIN(dial->deadline_ns, clock_now_ns() + SPARE_PATIENCE_NS);
    const enum trial_state *state = &link->spare.trial.state;

    while ((link->awaits_start || (*state != TRIAL_IDLE && *state != TRIAL_READY)) &&
           link->failure.status == STATUS_OK && clock_now_ns() < until_ns) {
        poll(&(struct pollfd){.fd = link->link.fd, .events = POLLIN}, 1, 1);
        verbs_take_events(link);
    }
}

enum status verbs_start(struct link *base, const struct welcome *welcome, const struct dial *dial,
                        struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (welcome->frame_size > link->met.path.mtu)
        return FAIL(err, STATUS_PROTOCOL, "the server's frames of %u bytes exceed the MTU of %u",
                    welcome->frame_size, link->met.path.mtu);
    link->lanes = calloc(welcome->workers, sizeof *link->lanes);
    if (!link->lanes)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a link");
    link->session = welcome->session;
    link->workers = welcome->workers;
    link->frame_size = welcome->frame_size;
    link->gpu_direct = dial->gpu_direct;
    if (survey(link, dial, err) != STATUS_OK || way_open_queues(link, err) != STATUS_OK)
        return err->status;
    while (link->awaits_start && link->failure.status == STATUS_OK) {
        if (dial_wait(dial, base->fd, POLLIN, err) != STATUS_OK)
            return err->status;
        verbs_take_events(link);
    }
    await_spare(link, dial);
    *err = link->failure;
    return err->status;
}

/* Without librdmacm only this, or else a keepalive, tells the server that we have gone. */
static void say_goodbye(struct verbs_link *link)
{
    uint64_t until_ns = clock_now_ns() + GOODBYE_PATIENCE_NS;
    enum status status = STATUS_OK;
    struct bytes message;
    struct error err;

    verbs_send_message(link, &(struct verbs_message){.type = VERBS_GOODBYE});
    while (!link->manager && (status == STATUS_OK || status == STATUS_AGAIN) &&
           !channel_is_drained(&link->way.channel) && clock_now_ns() < until_ns)
        status = channel_receive(&link->way.channel, &message, &err);
}

static void close_manager(struct verbs_link *link, bool forked)
{
    if (link->id && !forked)
        rdma_destroy_id(link->id);
    if (forked)
        close(link->manager->fd);
    else
        rdma_destroy_event_channel(link->manager);
}

/* In a child, any verbs call would act on the parent's objects, so the libraries' records stay. */
void verbs_close(struct link *base, bool forked)
{
    struct verbs_link *link = verbs_link_of(base);

    if (!forked && link->connected && link->failure.status == STATUS_OK)
        say_goodbye(link);
    client_rails_close(link, forked);
    way_close_queues(link, forked);
    for (uint32_t i = 0; link->lanes && i < link->workers; i++) {
        pinned_close(&link->lanes[i].requests, forked);
        region_unmap(&link->lanes[i].reply_memory);
    }
    spare_close(link, forked);
    way_close(link, &link->way, forked);
    local_ports_release(&link->pairs);
    host_device_release(link->met.device);
    if (link->manager)
        close_manager(link, forked);
    spool_free(&link->inbox);
    close(base->fd);
    free(link->lanes);
    free(link);
}

/* Real round trips, over each link that the address could use. They only read. */
#include <stdio.h>
#include <unistd.h>

#include "client/kvctl/doctor/doctor.h"
#include "client/kvctl/members.h"
#include "proto/base/clock.h"

enum { PROBES_A_NODE = 32, RAIL_PINGS = 50, RAIL_PAUSE_MS = 20 };

/* A path whose MTU is too small passes a ping, and drops frames that are full. */
static void send_full_frames(struct doctor *doctor, kvd_client *client, enum verdict on_failure)
{
    uint8_t key[KVD_MAX_KEY_SIZE] = "kvctl doctor";
    kvd_op ops[PROBES_A_NODE];

    for (size_t round = 0; round < kvd_node_count(client); round++) {
        /* One key for the whole batch keeps it to one worker, and so fills that worker's frames. */
        for (uint32_t n = 0; n < UINT16_MAX; n++) {
            store_u32(key + sizeof key - sizeof n, n);
            if (kvd_node_of(client, key, sizeof key) == round)
                break;
        }
        for (size_t i = 0; i < COUNT_OF(ops); i++)
            ops[i] = (kvd_op){.type = KVD_EXISTS_OP, .key = key, .key_size = sizeof key};
        /* A user's rule may refuse the key, but the frames have then arrived. */
        kvd_status status = kvd_batch(client, ops, COUNT_OF(ops));
        for (size_t i = 0; i < COUNT_OF(ops) && status == KVD_DENIED; i++)
            status = (kvd_status)ops[i].status;
        if (status != KVD_OK && status != KVD_DENIED)
            finding(doctor, on_failure, "mtu",
                    "a ping passes over %s, and full frames do not (%s); give both hosts and the "
                    "switches one MTU: sudo ip link set INTERFACE mtu 1500",
                    kvd_transport(client), kvd_strerror(status));
    }
}

/* A handle makes its rails once it has a buffer, and in the course of its calls. */
static void count_rails(struct doctor *doctor, kvd_client *client)
{
    kvd_node_info node = {.size = sizeof node};
    void *buffer;

    if (kvd_buffer_alloc(client, 1, &buffer) != KVD_OK)
        return;
    for (int round = 0; round < RAIL_PINGS; round++) {
        nanosleep(&(struct timespec){.tv_nsec = RAIL_PAUSE_MS * NS_PER_MS}, NULL);
        for (size_t i = 0; i < kvd_node_count(client); i++)
            kvd_ping(client, i);
    }
    for (size_t i = 0; i < kvd_node_count(client); i++) {
        if (kvd_node_describe(client, i, &node) == KVD_OK && strcmp(node.transport, "rdma") == 0)
            finding(doctor, VERDICT_OK, "rails", "large values reach %s over %u pair%s of ports",
                    node.name, node.rails, node.rails == 1 ? "" : "s");
    }
}

static void try_link(struct doctor *doctor, const char *address, const char *link,
                     enum verdict on_failure)
{
    kvd_client *client;
    static struct members_view view;

    if (kvd_connect(address, &doctor->options, &client) != KVD_OK) {
        finding(doctor, on_failure, "round trip", "%s: %s", link, kvd_last_error());
        return;
    }
    members_look(client, &view);
    for (const struct member *at = view.members; at < view.members + view.count; at++) {
        if (at->node.status == KVD_OK)
            finding(doctor, VERDICT_OK, "round trip", "%s: %s answered in %.1f us",
                    at->node.transport, at->node.name, at->node.round_trip_us);
        else
            finding(doctor, on_failure, "round trip", "%s: %s", link, at->node.error);
    }
    if (view.up == view.count && view.map.slots_leaderless == 0)
        send_full_frames(doctor, client, on_failure);
    if (view.up == view.count && doctor->port_count > 1 && strcmp(link, "rdma") == 0)
        count_rails(doctor, client);
    if (view.managed && on_failure == VERDICT_FAILURE)
        doctor_check_managed(doctor, &view);
    members_release(&view);
    kvd_close(client);
}

enum { CONFINED_SIZE = 2 * WIRE_ADDRESS_SIZE };

/* The doctor's address, confined to one transport. Returns `address`. */
static char *confine(char address[CONFINED_SIZE], const struct doctor *doctor,
                     enum transport transport)
{
    const char *link = transport_name(transport);
    const char *text = doctor->address_text;

    if (doctor->address.registry_count > 0) {
        size_t size = strcspn(text, "?");

        snprintf(address, CONFINED_SIZE, "%.*s?transport=%s", (int)(size - (text[size - 1] == '/')),
                 text, link);
    } else {
        snprintf(address, CONFINED_SIZE, "%s://%s", link, doctor->address.hosts);
    }
    return address;
}

static void try_transport(struct doctor *doctor, enum transport transport, enum verdict on_failure)
{
    char address[CONFINED_SIZE];

    try_link(doctor, confine(address, doctor, transport), transport_name(transport), on_failure);
}

static kvd_status try_to_connect(struct doctor *doctor, enum transport transport)
{
    char address[CONFINED_SIZE];
    kvd_client *client;
    kvd_status status = kvd_connect(confine(address, doctor, transport), &doctor->options, &client);

    kvd_close(client);
    return status;
}

/* An address that names no link then goes on with TLS by itself. */
static bool requires_tls(struct doctor *doctor)
{
    return doctor->secret.present && try_to_connect(doctor, TRANSPORT_TCP) == KVD_DENIED &&
           try_to_connect(doctor, TRANSPORT_TLS) == KVD_OK;
}

static void try_socket(struct doctor *doctor)
{
    if (!doctor->address_given && access(doctor->address.path, F_OK) != 0)
        finding(doctor, VERDICT_WARNING, "round trip",
                "not tried, since no kvd runs on this host; run kvd, or sudo systemctl start kvd, "
                "or name one: kvctl doctor ADDRESS");
    else
        try_link(doctor, doctor->address_text, "shm", VERDICT_FAILURE);
}

/* Connects as a program would that gives this address, and so leaves the link to the library. */
static void check_fallback(struct doctor *doctor)
{
    kvd_node_info node = {.size = sizeof node};
    kvd_client *client;

    if (kvd_connect(doctor->address_text, &doctor->options, &client) != KVD_OK)
        return;
    for (size_t i = 0; i < kvd_node_count(client); i++) {
        if (kvd_ping(client, i) == KVD_OK && kvd_node_describe(client, i, &node) == KVD_OK &&
            node.fallback[0])
            finding(doctor, VERDICT_WARNING, "fall-back", "programs will reach %s over TCP: %s",
                    node.name, node.fallback);
    }
    kvd_close(client);
}

void doctor_check_links(struct doctor *doctor)
{
    enum transport asked = doctor->address.transport;
    bool by_name = doctor->address.registry_count > 0;
    bool rdma_may_work = doctor->has_usable_port && (!by_name || doctor->cluster_has_rdma);
    bool tcp_may_work = !by_name || doctor->cluster_has_tcp;

    if (asked == TRANSPORT_SHM) {
        try_socket(doctor);
        return;
    }
    if (asked == TRANSPORT_TLS) {
        try_transport(doctor, TRANSPORT_TLS, VERDICT_FAILURE);
        return;
    }
    /* The link that was not asked for tells a fault of one link from a kvd that is not there. */
    if (asked == TRANSPORT_RDMA || (asked == TRANSPORT_ANY && !tcp_may_work))
        try_transport(doctor, TRANSPORT_RDMA, VERDICT_FAILURE);
    else if (rdma_may_work)
        try_transport(doctor, TRANSPORT_RDMA,
                      asked == TRANSPORT_ANY ? VERDICT_WARNING : VERDICT_NOTE);
    if (asked == TRANSPORT_ANY && tcp_may_work && requires_tls(doctor))
        try_transport(doctor, TRANSPORT_TLS, VERDICT_FAILURE);
    else if (asked == TRANSPORT_TCP || tcp_may_work)
        try_transport(doctor, TRANSPORT_TCP,
                      asked == TRANSPORT_RDMA ? VERDICT_NOTE : VERDICT_FAILURE);
    if (asked == TRANSPORT_ANY && doctor->has_usable_port && doctor->failures == 0)
        check_fallback(doctor);
}

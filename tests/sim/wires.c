/* All the simulated links: dialling them, passing packets to their ends, and their faults. */
#include <stdlib.h>

#include "tests/sim/wire.h"

static struct wire *wires;

/* Nodes dial each other many times in a seed, and rings are large. */
void wire_free_unused_rings(struct wire *wire)
{
    for (size_t i = 0; i < COUNT_OF(wire->memory) && wire->destroyed && !wire->news; i++) {
        free(wire->memory[i]);
        wire->memory[i] = NULL;
    }
}

void wire_send_down(struct wire *wire, enum packet_kind kind, struct bytes data)
{
    if (!wire->cut)
        network_send(wire, kind, data);
}

void wire_take_packet(struct packet *packet)
{
    struct wire *wire = packet->wire;
    enum packet_kind kind = packet->kind;
    bool down = packet_goes_down(kind);

    threads_stir(wire->routes[!down].to);
    if (!down && wire->serving)
        wire_arrive_at_server(wire, packet);
    if (down && wire->news) {
        *wire->news = true;
        wire->hung_up |= kind == PACKET_HANG_DOWN;
    }
    if (!wire->news || !down || kind == PACKET_HANG_DOWN || kind == PACKET_WAKE_DOWN) {
        free(packet);
        return;
    }
    struct packet **last = &wire->inbox;
    while (*last)
        last = &(*last)->next;
    packet->next = NULL;
    *last = packet;
}

struct route *wire_route(struct wire *wire, bool up)
{
    return &wire->routes[up];
}

enum status wire_dial(struct sim_node *node, enum wire_kind kind, struct caller *caller,
                      struct link **link, struct error *err)
{
    struct sim_node *running = sim.running;

    if (!node->server)
        return FAIL(err, STATUS_UNAVAILABLE, "nothing listens");

    struct wire *wire = sim_alloc(sizeof *wire);
    struct session_config config = {.link = wire_server_end(kind),
                                    .owner = &node->server->control,
                                    .frame_size = sim.frame_size,
                                    .peer = "a client"};
    *wire = (struct wire){.next = wires};
    wires = wire;
    wire->node = sim.running = node;
    wire->kind = kind;
    threads_stir(node_index(node));
    wire->routes[0] = (struct route){
        .from = node_index(node), .to = caller->party, .blockable = kind != WIRE_SHARED};
    wire->routes[1] = (struct route){
        .from = caller->party, .to = node_index(node), .blockable = kind != WIRE_SHARED};
    list_init(&wire->moves);
    enum status status = session_start(&wire->session, node->server, &config, err);
    sim.running = running;
    if (status != STATUS_OK)
        return status;
    wire->serving = true;
    wire->news = &caller->news;
    wire->link = (struct link){
        .ops = wire_client_end(kind), .fd = -1, .reply_bytes = WIRE_MIN_REPLY_RING << sim_below(3)};
    *link = &wire->link;
    return STATUS_OK;
}

void wires_hold(uint32_t party, bool all, uint64_t until_ns)
{
    sim_trace("wires from %u are held for %lu ms", party, (until_ns - sim.now_ns) / NS_PER_MS);
    sim.troubled_until_ns = MAX(sim.troubled_until_ns, until_ns);
    for (struct wire *wire = wires; wire; wire = wire->next) {
        struct route *up = &wire->routes[1];

        if (wire->news && up->from == party && up->blockable && (all || sim_below(2)))
            up->held_until_ns = MAX(up->held_until_ns, until_ns);
    }
}

void wires_reset_held(void)
{
    sim_trace("the held wires are reset");
    for (struct wire *wire = wires; wire; wire = wire->next) {
        if (wire->news && wire->routes[1].held_until_ns > sim.now_ns) {
            wire_send_down(wire, PACKET_HANG_DOWN, bytes_of(NULL, 0));
            wire->cut = true;
        }
    }
}

void wires_cut(const struct sim_node *node)
{
    for (struct wire *wire = wires; wire; wire = wire->next) {
        wire->muted |= wire->routes[1].from == node_index(node);
        if (wire->node != node)
            continue;
        /* A host on a fabric can vanish without a word. */
        if (wire->serving && (wire->kind == WIRE_SHARED || sim_below(2)))
            wire_send_down(wire, PACKET_HANG_DOWN, bytes_of(NULL, 0));
        wire->cut = true;
    }
}

void wires_free(void)
{
    for (struct wire *wire; (wire = wires); free(wire)) {
        wires = wire->next;
        SIM_CHECK(!wire->serving && !wire->news);
        for (struct packet *packet; (packet = wire->inbox); free(packet))
            wire->inbox = packet->next;
        for (size_t i = 0; i < COUNT_OF(wire->memory); i++)
            free(wire->memory[i]);
        free(wire->lent);
        free(wire->attached);
    }
}

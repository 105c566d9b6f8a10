#include <stdlib.h>

#include "tests/sim/sim.h"

static struct packet *in_flight; /* soonest first */

static uint64_t latency_ns(void)
{
    uint64_t ns = 2 * NS_PER_US + sim_below(20 * NS_PER_US);

    return sim_chance(sim.faults.delay) ? ns << sim_below(12) : ns;
}

static void launch(struct wire *wire, enum packet_kind kind, struct bytes data, uint64_t words,
                   uint64_t due_ns)
{
    struct packet *packet = sim_alloc(sizeof *packet + data.size);
    struct packet **at = &in_flight;

    while (*at && (*at)->due_ns <= due_ns)
        at = &(*at)->next;
    *packet = (struct packet){*at, due_ns, wire, kind, words, data.size};
    copy_small(packet->data, data.data, data.size);
    *at = packet;
}

static void launch_unreliably(struct wire *wire, enum packet_kind kind, struct bytes data,
                              uint64_t words)
{
    if (sim_chance(sim.faults.drop)) {
        sim.tallies.dropped++;
        return;
    }
    launch(wire, kind, data, words, sim.now_ns + latency_ns());
    if (sim_chance(sim.faults.duplicate)) {
        sim.tallies.duplicated++;
        launch(wire, kind, data, words, sim.now_ns + (latency_ns() << sim_below(8)));
    }
}

void network_block(uint32_t from, uint32_t to, uint64_t until_ns)
{
    sim_trace("nothing gets from %u to %u for %lu ms", from, to,
              (until_ns - sim.now_ns) / NS_PER_MS);
    sim.blocked_until_ns[from][to] = MAX(sim.blocked_until_ns[from][to], until_ns);
    sim.troubled_until_ns = MAX(sim.troubled_until_ns, until_ns);
}

void network_cut(uint32_t one, uint32_t other, uint64_t until_ns)
{
    network_block(one, other, until_ns);
    network_block(other, one, until_ns);
}

static bool is_blocked(const struct route *route)
{
    return route->blockable && sim.blocked_until_ns[route->from][route->to] > sim.now_ns;
}

/* What is sent again until it arrives gets through some time after a partition has ended. */
static uint64_t departure_ns(const struct route *route)
{
    uint64_t open_ns = sim.blocked_until_ns[route->from][route->to];

    if (!is_blocked(route))
        return MAX(sim.now_ns, route->held_until_ns);
    open_ns += sim_below(NS_PER_US << sim_below(18));
    sim.troubled_until_ns = MAX(sim.troubled_until_ns, open_ns);
    return MAX(open_ns, route->held_until_ns);
}

void network_send(struct wire *wire, enum packet_kind kind, struct bytes data)
{
    struct route *route = wire_route(wire, !packet_goes_down(kind));

    sim.tallies.held_frames += route->held_until_ns > sim.now_ns;
    if (kind == PACKET_MOVE) {
        uint64_t there_ns = departure_ns(route);
        uint64_t back_ns = departure_ns(wire_route(wire, false));
        launch(wire, kind, data, 0, MAX(there_ns, back_ns) + latency_ns());
    } else if (kind < PACKET_WRITE) {
        uint64_t due_ns = departure_ns(route);
        due_ns += latency_ns();
        route->ordered_ns = MAX(route->ordered_ns, due_ns);
        launch(wire, kind, data, 0, route->ordered_ns);
    } else if (is_blocked(route)) {
        sim.tallies.dropped++;
    } else if (route->held_until_ns > sim.now_ns) {
        launch(wire, kind, data, UINT64_MAX, route->held_until_ns);
    } else if (kind == PACKET_WRITE && sim_chance(sim.faults.tear)) {
        uint64_t some = sim_below(UINT64_MAX);
        sim.tallies.torn++;
        launch_unreliably(wire, kind, data, some);
        launch_unreliably(wire, kind, data, ~some);
    } else {
        launch_unreliably(wire, kind, data, UINT64_MAX);
    }
}

uint64_t network_next_ns(void)
{
    return in_flight ? in_flight->due_ns : NEVER;
}

void network_deliver_next(void)
{
    struct packet *packet = in_flight;

    in_flight = packet->next;
    wire_take_packet(packet);
}

void network_clear(void)
{
    for (struct packet *packet; (packet = in_flight); free(packet))
        in_flight = packet->next;
}

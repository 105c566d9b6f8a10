#include "daemon/link/in_process.h"

#include <stdlib.h>

#include "daemon/serve/server.h"

void in_process_open_lane(struct session *session, struct lane *lane)
{
    static const struct error no_memory = {STATUS_NO_MEMORY, "the server is out of memory"};

    lane->link_state = rings_allocate(&lane->rings);
    session_lane_ready(session, lane, lane->link_state ? NULL : &no_memory);
}

void in_process_free_lanes(struct session *session)
{
    for (uint32_t i = 0; i < session->server->config.workers; i++)
        if (session->lanes[i])
            free(session->lanes[i]->link_state);
}

void in_process_acknowledge(struct lane *lane, uint32_t ack)
{
    /* Pairs with the worker's load, after which it writes over the frames that we have read. */
    atomic_store_explicit(&lane->rings.signals->ack, ack, memory_order_release);
    lane_wake(lane);
}

/* What a buffer needs of all the sessions: that they let go of it. */
#include "client/lib/router/private.h"
#include "client/lib/session/request.h"

struct buffers *router_buffers(const struct router *router)
{
    return router->group.buffers;
}

void router_prepare_buffer(struct router *router, const struct buffer *buffer)
{
    for (uint32_t i = 0; i < router->node_count; i++) {
        if (router->nodes[i]->state == NODE_UP)
            client_session_prepare(router->nodes[i]->session, buffer);
    }
}

void router_wait_for_loans(struct router *router, uint64_t wait_ns)
{
    struct environment *environment = router->group.environment;
    uint64_t start_ns = router_now_ns(router);

    while (buffers_call_in_loans(router->group.buffers) &&
           router_now_ns(router) - start_ns < wait_ns) {
        if (environment)
            environment->wait(environment, NEVER);
        else
            nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
    }
}

static bool is_withdrawn(const struct node *node, const struct buffer *buffer)
{
    return node->state != NODE_UP || client_session_withdraw(node->session, buffer);
}

/* Waits for each server that must let go first. One that does not in time loses its session. */
static void withdraw(struct router *router, const struct buffer *buffer)
{
    static const struct error late = {STATUS_TIMEOUT, "it did not let go of a buffer in time"};
    uint64_t deadline_ns = router_now_ns(router) + router->group.timeout_ns;

    for (uint32_t i = 0; i < router->node_count;) {
        uint64_t now_ns = router_now_ns(router);
        if (is_withdrawn(router->nodes[i], buffer))
            i++;
        else if (now_ns >= deadline_ns)
            client_session_fail(router->nodes[i]->session, &late);
        else
            router_sleep(router, MIN(deadline_ns, now_ns + NS_PER_MS));
    }
}

static bool is_in_use(const struct node *node, const struct buffer *buffer)
{
    return request_queue_touches(&node->held, buffer_region(buffer)) ||
           (node->session && client_session_uses(node->session, buffer));
}

enum status router_release_buffer(struct router *router, struct buffer *buffer, struct error *err)
{
    bool in_use = follower_uses(router->follower, buffer);

    for (uint32_t i = 0; i < router->node_count && router->pending > 0; i++)
        in_use |= is_in_use(router->nodes[i], buffer);
    if (in_use)
        return FAIL(err, STATUS_INVALID, "an operation is using the buffer; wait for it first");
    withdraw(router, buffer);
    buffers_remove(router->group.buffers, buffer);
    return STATUS_OK;
}

void router_withdraw_devices(struct router *router)
{
    const struct buffer *buffer;

    /* Freeing device memory that another process has open is undefined. */
    for (uint32_t i = 0; router->pending == 0 && (buffer = buffers_at(router->group.buffers, i));
         i++)
        if (buffer_region(buffer)->gpu)
            withdraw(router, buffer);
}

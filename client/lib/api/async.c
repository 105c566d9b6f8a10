/* The calls that start operations and hand them back later. */
#include "client/lib/api/private.h"

void kvd_submit(kvd_client *client, kvd_op *const *ops, size_t count)
{
    router_submit(client->router, ops, count);
}

void kvd_flush(kvd_client *client)
{
    router_flush(client->router);
}

size_t kvd_poll(kvd_client *client, kvd_op **done, size_t capacity, int wait_ms)
{
    return router_poll(client->router, done, capacity, wait_ms);
}

size_t kvd_pending(const kvd_client *client)
{
    return router_pending(client->router);
}

int kvd_fd(const kvd_client *client)
{
    return router_fd(client->router);
}

int kvd_arm(kvd_client *client)
{
    return router_arm(client->router);
}

const char *kvd_op_error(kvd_client *client, const kvd_op *op)
{
    router_explain(client->router, op, &client->explanation);
    return client->explanation.text;
}

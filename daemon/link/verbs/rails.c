#include "daemon/link/verbs/rails.h"

#include <stdlib.h>

#include "daemon/base/log.h"

/* The rail's own records, and what a driver keeps for its queues. */
enum { RAIL_BYTES = 64 << 10 };

struct served_rail {
    struct rail_owner owner;
    struct connection *connection;
    struct nic_user user;
    struct path_ends ends;
    struct rail *rail;
    struct offload offload;
    struct verbs_message message; /* the request, which a helper turns into the answer */
    bool opening;
    bool stopping;
    bool dispensable;
};

static struct served_rail *served_by(struct offload *offload)
{
    return CONTAINER_OF(offload, struct served_rail, offload);
}

static void close_rail(struct offload *offload)
{
    rail_close(served_by(offload)->rail);
}

static void closed(struct offload *offload)
{
    struct served_rail *served = served_by(offload);
    struct connection *connection = served->connection;

    server_refund(served->owner.nic->server_link->server, RAIL_BYTES);
    list_remove(&served->user.listed);
    free(served);
    connection_release_part(connection);
}

static void on_stopped(struct job *job)
{
    struct served_rail *served = CONTAINER_OF(job, struct served_rail, owner.stopped);

    offload_start(&served->offload, served->owner.loop, served->owner.helper, close_rail, closed);
}

static void stop(struct served_rail *served)
{
    if (served->stopping)
        return;
    served->stopping = true;
    served->connection->rails[served->message.rail] = NULL;
    if (!served->opening)
        rail_stop(served->rail);
}

static void give_up(struct served_rail *served, const char *why, bool ends_session)
{
    struct connection *connection = served->connection;

    if (served->stopping)
        return;
    stop(served);
    if (!ends_session)
        log_info("a rail of %s on %s has failed, and its large values take the others: %s",
                 connection->arrival.peer, served->owner.nic->port->device, why);
    else if (connection->state == CONNECTION_OPEN)
        session_end(&connection->session, why);
}

static void on_broken(struct job *job)
{
    struct served_rail *served = CONTAINER_OF(job, struct served_rail, owner.broke);

    give_up(served, served->owner.failure, served->owner.ends_session);
}

static void on_nic_broken(struct nic_user *user, const char *why)
{
    struct served_rail *served = CONTAINER_OF(user, struct served_rail, user);

    give_up(served, why, !served->dispensable);
}

static void open_rail(struct offload *offload)
{
    struct served_rail *served = served_by(offload);
    struct verbs_message *message = &served->message;
    struct error *err = &message->refusal;
    struct port port;
    struct path path;
    enum status status = nic_find_path(served->owner.nic, &served->ends, &port, &path, err);

    err->status = status ? status
                         : rail_open(&served->owner, &port, &path, message, &served->rail,
                                     &message->end, err);
}

static void adopt(struct offload *offload)
{
    rail_adopt(served_by(offload)->rail);
}

static void adopted(struct offload *offload)
{
    struct served_rail *served = served_by(offload);

    served->opening = false;
    if (served->stopping)
        rail_stop(served->rail);
    connection_answer(served->connection, VERBS_BULK_READY, &served->message);
}

static void opened(struct offload *offload)
{
    struct served_rail *served = served_by(offload);

    if (served->rail) {
        offload_start(offload, served->owner.loop, &served->owner.nic->port->bulk.loop, adopt,
                      adopted);
        return;
    }
    stop(served);
    connection_answer(served->connection, VERBS_BULK_READY, &served->message);
    on_stopped(&served->owner.stopped);
}

static enum status start(struct connection *connection, const struct verbs_message *request,
                         struct error *err)
{
    struct server *server = connection->session.server;
    struct path_ends ends = connection->arrival.ends;
    struct nic *nic = connection->nic;

    if ((request->is_extended &&
         connection_resolve(connection, &request->pair, &nic, &ends, err)) ||
        connection_check_parts(connection, err))
        return err->status;
    if (!server_charge(server, RAIL_BYTES))
        return FAIL(err, STATUS_LIMIT, "kvd's sessions.memory is used up; raise it");
    struct served_rail *served = malloc(sizeof *served);
    if (!served) {
        server_refund(server, RAIL_BYTES);
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    }

    struct loop *helper = connection_helper_for(connection, &ends);
    *served = (struct served_rail){.owner = {.nic = nic,
                                             .table = &connection->rail_table,
                                             .loop = &nic->server_link->loop,
                                             .helper = helper,
                                             .broke.run = on_broken,
                                             .stopped.run = on_stopped},
                                   .connection = connection,
                                   .user.broke = on_nic_broken,
                                   .ends = ends,
                                   .message = *request,
                                   .opening = true,
                                   .dispensable = request->rail_flags & RAIL_DISPENSABLE};
    nic_join(nic, &served->user);
    connection->parts++;
    connection->rails[request->rail] = served;
    offload_start(&served->offload, served->owner.loop, helper, open_rail, opened);
    return STATUS_OK;
}

enum status rails_take_request(struct connection *connection, const struct verbs_message *request,
                               struct error *err)
{
    struct served_rail *old = connection->rails[request->rail];
    struct verbs_message refused = *request;

    if (old && old->opening)
        return FAIL(err, STATUS_PROTOCOL, "a rail was asked for twice");
    if (old)
        stop(old);
    if (start(connection, request, &refused.refusal) != STATUS_OK)
        connection_answer(connection, VERBS_BULK_READY, &refused);
    return STATUS_OK;
}

void rails_stop_one(struct connection *connection, uint8_t number)
{
    if (connection->rails[number])
        stop(connection->rails[number]);
}

void rails_stop(struct connection *connection)
{
    for (size_t i = 0; i < COUNT_OF(connection->rails); i++)
        rails_stop_one(connection, (uint8_t)i);
}

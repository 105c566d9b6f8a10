/* A session's life: dialling, opening and ending. */
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/lib/buffers/value.h"
#include "client/lib/session/lane_private.h"

/* The dial keeps its deadline itself and has the better message, unless it is stuck this long. */
#define DIAL_STUCK_NS (250 * NS_PER_MS)

static bool watch(const struct client_session *session, int fd, uint32_t before, uint32_t events)
{
    return fd < 0 || session->sink->watch(session->sink, fd, before, events);
}

static struct client_session *create(struct session_group *group, struct session_sink *sink)
{
    struct client_session *session = calloc(1, sizeof *session);

    if (session) {
        session->group = group;
        session->sink = sink;
        session->device_buffers = buffers_on_devices(group->buffers);
        op_queue_init(&session->done);
        op_queue_init(&session->waiting);
        list_init(&session->active);
    }
    return session;
}

enum status client_session_open(struct session_group *group, struct session_sink *sink,
                                const struct target *target, struct client_session **result,
                                struct error *err)
{
    struct client_session *session = create(group, sink);
    if (!session)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a session");

    uint64_t patience_ns = target->patience_ns ? target->patience_ns : NEVER;
    session->dial_deadline_ns =
        client_session_now_ns(session) + MIN(patience_ns, group->timeout_ns);
    enum status status =
        dialer_start(group->environment, target, &group->credentials, session->dial_deadline_ns,
                     &session->dialer, &session->dialer_fd, err);
    if (status == STATUS_OK && !watch(session, session->dialer_fd, 0, EPOLLIN)) {
        status = FAIL(err, STATUS_SYSTEM, "cannot watch a descriptor: %m");
        dialer_close(session->dialer, false);
    }
    if (status == STATUS_OK)
        *result = session;
    else
        free(session);
    return status;
}

static enum status take_connection(struct client_session *session, const struct dialed *connection,
                                   struct error *err)
{
    const struct welcome *welcome = &connection->welcome;
    struct link *link = connection->link;
    struct client_lane **lanes = calloc(welcome->workers, sizeof(void *));
    enum status status;

    if (!lanes)
        status = FAIL(err, STATUS_NO_MEMORY, "out of memory for a session");
    else if (!watch(session, link->fd, 0, EPOLLIN))
        status = FAIL(err, STATUS_SYSTEM, "cannot watch a descriptor: %m");
    else if ((status = session->sink->admit(session->sink, connection, err)) != STATUS_OK)
        watch(session, link->fd, EPOLLIN, 0);
    if (status != STATUS_OK) {
        free(lanes);
        link->ops->close(link, false);
        return status;
    }

    session->link = link;
    session->lanes = lanes;
    session->watched = EPOLLIN;
    session->id = welcome->session;
    session->workers = welcome->workers;
    session->frame_size = welcome->frame_size;
    session->park_ns = welcome->park_us * NS_PER_US;
    return STATUS_OK;
}

enum status client_session_adopt(struct session_group *group, struct session_sink *sink,
                                 const struct dialed *connection, struct client_session **result,
                                 struct error *err)
{
    struct client_session *session = create(group, sink);
    if (!session) {
        connection->link->ops->close(connection->link, false);
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a session");
    }

    enum status status = take_connection(session, connection, err);
    if (status == STATUS_OK)
        *result = session;
    else
        free(session);
    return status;
}

void client_session_abandon(struct client_session *session, kvd_op *op, enum op_reach reach,
                            enum status cause)
{
    if (cause == STATUS_TIMEOUT || cause == STATUS_BUFFER_LENT)
        op->status = (int32_t)cause;
    else if (reach == REACH_NODE && request_writes(op))
        op->status = KVD_OUTCOME_UNKNOWN;
    else
        op->status = KVD_UNAVAILABLE;
    session->sink->abandon(session->sink, op, reach);
}

static void abandon_waiting(struct client_session *session, enum status status)
{
    for (kvd_op *op; (op = op_queue_pop(&session->waiting));) {
        op->status = (int32_t)status;
        session->sink->abandon(session->sink, op, REACH_NOWHERE);
    }
}

static void end_dial(struct client_session *session, bool forked)
{
    if (!forked)
        watch(session, session->dialer_fd, EPOLLIN, 0);
    dialer_close(session->dialer, forked);
    session->dialer = NULL;
}

static void end_link(struct client_session *session, enum status cause, bool forked)
{
    struct session_group *group = session->group;
    struct link *link = session->link;
    bool lent = !forked && link->ops->revoke && !link->ops->revoke(link);

    if (!forked)
        watch(session, link->fd, session->watched, 0);
    for (uint32_t i = 0; i < session->workers; i++)
        if (session->lanes[i])
            client_lane_close(session->lanes[i], cause, lent);
    free(session->lanes);
    group->counters.doorbells += link->counters.doorbells;
    group->counters.completions += link->counters.completions;
    group->counters.reroutes += link->counters.reroutes;
    shared_buffers_end(session, forked);
    if (!lent || !buffers_keep_borrower(group->buffers, link))
        link->ops->close(link, forked);
    session->only_lane = NULL;
    session->lanes = NULL;
    session->link = NULL;
    group->unflushed -= session->unflushed;
    session->unflushed = session->expects_control = false;
}

static void end(struct client_session *session, enum status cause, bool forked)
{
    bool was_open = session->link != NULL;

    client_session_deliver(session);
    if (session->dialer)
        end_dial(session, forked);
    if (was_open)
        end_link(session, cause, forked);
    /* Operations that waited for a dial share its fate, unless the dial itself went well. */
    abandon_waiting(session, was_open ? STATUS_UNAVAILABLE : cause);
}

static void fail_at(struct client_session *session, struct session_end *how)
{
    if (session->link)
        error_prefix(&how->cause, "%s", session->link->address);
    end(session, how->cause.status, false);
    session->sink->ended(session->sink, how);
}

void client_session_fail(struct client_session *session, const struct error *cause)
{
    fail_at(session, &(struct session_end){*cause, .at_ns = client_session_now_ns(session)});
}

void client_session_close(struct client_session *session, bool forked)
{
    if (session)
        end(session, STATUS_UNAVAILABLE, forked);
    free(session);
}

bool client_session_take_dial(struct client_session *session)
{
    struct dialed connection;
    struct error err;
    enum status status = dialer_result(session->dialer, &connection, &err);
    if (status == STATUS_PENDING)
        return false;

    end_dial(session, false);
    if (connection.new_secret.present)
        session->group->credentials.secrets.first = connection.new_secret;
    explicit_bzero(&connection.new_secret, sizeof connection.new_secret);
    if (status == STATUS_OK && take_connection(session, &connection, &err) == STATUS_OK)
        client_session_start_waiting(session);
    else
        fail_at(session, &(struct session_end){err, connection.ended_ns, connection.unlocated});
    return true;
}

uint64_t client_session_run_dial_timer(struct client_session *session, uint64_t now_ns)
{
    static const struct error stuck = {
        STATUS_UNAVAILABLE, "connecting took too long; run kvctl doctor with the address"};

    /* In an environment the dial has no thread, and sees its deadline only when it is called. */
    if (now_ns < session->dial_deadline_ns)
        return session->dial_deadline_ns;
    if (now_ns < session->dial_deadline_ns + DIAL_STUCK_NS)
        return session->dial_deadline_ns + DIAL_STUCK_NS;
    client_session_fail(session, &stuck);
    return NEVER;
}

void client_session_watch_output(struct client_session *session)
{
    uint32_t events = session->link->blocked ? EPOLLIN | EPOLLOUT : EPOLLIN;

    if (events != session->watched && watch(session, session->link->fd, session->watched, events))
        session->watched = events;
}

void client_session_probe(struct client_session *session)
{
    if (session->link->ops->probe)
        session->link->ops->probe(session->link);
}

bool client_session_is_busy(const struct client_session *session)
{
    LIST_EACH (at, &session->active)
        if (client_lane_is_busy(client_lane_at(at)))
            return true;
    return session->waiting.head != NULL;
}

void client_session_visit(const struct client_session *session, op_visitor *visit, void *context)
{
    LIST_EACH (at, &session->active)
        client_lane_visit(client_lane_at(at), visit, context);
    op_queue_visit(&session->waiting, visit, context);
}

uint64_t client_session_silent_since(const struct client_session *session)
{
    uint64_t since_ns = NEVER;

    LIST_EACH (at, &session->active) {
        const struct client_lane *lane = client_lane_at(at);
        if (!lane->progressed && client_lane_is_busy(lane))
            since_ns = MIN(since_ns, lane->progress_ns);
    }
    return since_ns;
}

struct region_search {
    const struct region *region;
    bool found;
};

static void search_region(void *context, const kvd_op *op)
{
    struct region_search *search = context;

    search->found = search->found || value_touches(op, search->region);
}

bool client_session_uses(const struct client_session *session, const struct buffer *buffer)
{
    struct region_search search = {buffer_region(buffer), false};

    client_session_visit(session, search_region, &search);
    return search.found;
}

struct session_facts client_session_facts(const struct client_session *session)
{
    return (struct session_facts){session->id, session->workers, session->link, &session->refusal};
}

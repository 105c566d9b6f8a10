#include "daemon/serve/admission.h"

#include "daemon/base/process.h"
#include "daemon/serve/lane_private.h"
#include "daemon/serve/server_private.h"
#include "daemon/serve/session_private.h"

/* An RDMA session has its rings, its control buffers, and what the driver maps for its queues. */
enum { SHM_SESSION_MAPPINGS = 1, RDMA_SESSION_MAPPINGS = 4 };

static bool has_socket(enum transport transport)
{
    return transport != TRANSPORT_RDMA;
}

static uint32_t mappings_of(enum transport transport)
{
    return transport == TRANSPORT_SHM    ? SHM_SESSION_MAPPINGS
           : transport == TRANSPORT_RDMA ? RDMA_SESSION_MAPPINGS
                                         : 0;
}

static enum status out_of_places(struct server *server, struct error *err)
{
    return FAIL(err, STATUS_LIMIT,
                "kvd has its sessions.max of %u clients; raise it, or close idle clients",
                (uint32_t)atomic_load(&server_private(server)->session_places.limit));
}

enum status admission_out_of_memory(struct error *err)
{
    return FAIL(err, STATUS_LIMIT,
                "kvd's sessions.memory is used up; raise it, or close idle clients");
}

enum status server_take_mappings(struct server *server, uint32_t count, struct error *err)
{
    if (count == 0 || budget_take(&server_private(server)->mappings, count))
        return STATUS_OK;
    return FAIL(err, STATUS_LIMIT,
                "kvd's clients have all the mappings that vm.max_map_count leaves them; raise it "
                "and reload kvd, or close idle clients");
}

void server_return_mappings(struct server *server, uint32_t count)
{
    budget_return(&server_private(server)->mappings, count);
}

enum status admission_take_place(struct server *server, enum transport transport, struct error *err)
{
    struct server_private *own = server_private(server);

    if (!budget_take(&own->session_places, 1))
        return out_of_places(server, err);
    if (has_socket(transport) && !budget_take(&own->socket_sessions, 1)) {
        process_out_of_descriptors(err);
        goto return_place;
    }
    if (server_take_mappings(server, mappings_of(transport), err) != STATUS_OK)
        goto return_socket;
    return STATUS_OK;

return_socket:
    budget_return(&own->socket_sessions, has_socket(transport));
return_place:
    budget_return(&own->session_places, 1);
    return err->status;
}

void admission_return_place(struct server *server, enum transport transport)
{
    server_return_mappings(server, mappings_of(transport));
    budget_return(&server_private(server)->socket_sessions, has_socket(transport));
    budget_return(&server_private(server)->session_places, 1);
}

bool admission_take_member_place(const struct session *session)
{
    return session->own->is_member &&
           budget_take(&server_private(session->server)->member_places, 1);
}

void admission_return_member_place(struct server *server)
{
    budget_return(&server_private(server)->member_places, 1);
}

bool server_admit(struct server *server)
{
    struct error ignored;

    return admission_take_place(server, TRANSPORT_TCP, &ignored) == STATUS_OK;
}

void server_dismiss(struct server *server)
{
    admission_return_place(server, TRANSPORT_TCP);
}

void server_explain_refusal(struct server *server, struct error *err)
{
    if (budget_is_spent(&server_private(server)->session_places))
        out_of_places(server, err);
    else if (budget_is_spent(&server_private(server)->socket_sessions))
        process_out_of_descriptors(err);
    else
        admission_out_of_memory(err);
}

bool server_charge(struct server *server, size_t bytes)
{
    return budget_take(&server_private(server)->session_memory, bytes);
}

void server_refund(struct server *server, size_t bytes)
{
    budget_return(&server_private(server)->session_memory, bytes);
}

static bool is_half_taken(struct budget *budget)
{
    return counter_read(budget->used) > atomic_load(&budget->limit) / 2;
}

bool server_is_crowded(struct server *server)
{
    return is_half_taken(&server_private(server)->session_places) ||
           is_half_taken(&server_private(server)->socket_sessions) ||
           is_half_taken(&server_private(server)->session_memory);
}

void server_set_session_limits(struct server *server, uint32_t max_sessions, size_t memory)
{
    atomic_store(&server_private(server)->session_places.limit, max_sessions);
    atomic_store(&server_private(server)->session_memory.limit, memory);
}

void server_set_process_bounds(struct server *server, const struct process_bounds *bounds)
{
    atomic_store(&server_private(server)->most_sockets, bounds->sockets);
    atomic_store(&server_private(server)->socket_sessions.limit, bounds->socket_sessions);
    atomic_store(&server_private(server)->mappings.limit, bounds->mappings);
}

static void unlist(struct session *session)
{
    server_private(session->server)->handshake_count -= session->own->shaking_hands;
    session->own->shaking_hands = false;
    list_remove(&session->own->listed);
}

/*
 * Ends the oldest handshake if there is no room for a new one, so that connections which never
 * speak cannot keep real clients out. The lock must be held.
 */
static void make_way_for(const struct session *session)
{
    struct server_private *own = server_private(session->server);
    uint64_t sockets = counter_read(&own->socket_sessions_used) + own->handshake_count;
    bool out_of_sockets = has_socket(session->link->transport) && own->handshake_count > 0 &&
                          sockets >= atomic_load(&own->most_sockets);

    if (!out_of_sockets && own->handshake_count < ADMISSION_MAX_HANDSHAKES)
        return;
    struct session *oldest =
        LIST_FIRST_OF(&own->handshakes, struct session_private, listed)->session;
    unlist(oldest);
    atomic_store(&oldest->own->out_of_descriptors,
                 out_of_sockets && has_socket(oldest->link->transport));
    session_end_soon(oldest);
    counter_add_shared(&own->base.counters.sessions_refused, 1);
}

bool admission_enter(struct session *session)
{
    struct server *server = session->server;

    pthread_mutex_lock(&server_private(server)->sessions_lock);
    bool welcome = !server_private(server)->refusing;
    if (welcome) {
        make_way_for(session);
        list_append(&server_private(server)->handshakes, &session->own->listed);
        session->own->shaking_hands = true;
        server_private(server)->handshake_count++;
        atomic_fetch_add(&server_private(server)->undestroyed, 1);
    }
    pthread_mutex_unlock(&server_private(server)->sessions_lock);
    return welcome;
}

void admission_settle(struct session *session)
{
    pthread_mutex_lock(&server_private(session->server)->sessions_lock);
    unlist(session);
    session->own->serial = ++server_private(session->server)->last_serial;
    session->own->opened_ns = session->server->config.now_ns();
    list_append(&server_private(session->server)->sessions, &session->own->listed);
    pthread_mutex_unlock(&server_private(session->server)->sessions_lock);
}

void admission_leave(struct session *session)
{
    pthread_mutex_lock(&server_private(session->server)->sessions_lock);
    unlist(session);
    pthread_mutex_unlock(&server_private(session->server)->sessions_lock);
}

void admission_close(struct server *server)
{
    pthread_mutex_lock(&server_private(server)->sessions_lock);
    server_private(server)->refusing = true;
    LIST_EACH (node, &server_private(server)->handshakes)
        session_end_soon(CONTAINER_OF(node, struct session_private, listed)->session);
    pthread_mutex_unlock(&server_private(server)->sessions_lock);
}

void admission_visit(struct server *server, void (*visit)(struct session *session, void *context),
                     void *context)
{
    pthread_mutex_lock(&server_private(server)->sessions_lock);
    LIST_EACH (node, &server_private(server)->sessions)
        visit(CONTAINER_OF(node, struct session_private, listed)->session, context);
    pthread_mutex_unlock(&server_private(server)->sessions_lock);
}

static uint32_t ring_size(uint32_t wanted, uint32_t least, uint32_t most)
{
    uint32_t size = MAX(least, MIN(wanted, most));

    return 1U << (31 - __builtin_clz(size));
}

size_t admission_grant_rings(const struct session *session, uint32_t reply_bytes,
                             struct rings *rings)
{
    struct server *server = session->server;
    size_t limit = atomic_load(&server_private(server)->session_memory.limit);
    size_t used = counter_read(&server->counters.sessions_memory);
    uint32_t frame = session->frame_size;

    /* Keeping four fifths for the smallest lanes lets 1,000 sessions reach 64 workers in 2G. */
    uint32_t allowed = used + WIRE_MAX_REPLY_RING < limit / 8 ? WIRE_MAX_REPLY_RING
                       : used < limit / 6                     ? WIRE_MAX_REPLY_RING / 4
                                                              : 0;
    uint32_t replies =
        ring_size(MIN(reply_bytes, allowed), WIRE_MIN_REPLY_RING, WIRE_MAX_REPLY_RING);
    uint32_t requests = ring_size(replies / 2, WIRE_MIN_REQUEST_RING, WIRE_MAX_REQUEST_RING);
    size_t charge = sizeof(struct lane_private) + sizeof(struct lane_signals) + requests + replies;

    rings->requests = (struct ring){.slots = requests / frame, .frame_size = frame};
    rings->replies = (struct ring){.slots = replies / frame, .frame_size = frame};
    return server_charge(server, charge) ? charge : 0;
}

uint32_t admission_grant_inbox(struct server *server, uint32_t wanted)
{
    size_t limit = atomic_load(&server_private(server)->session_memory.limit);
    size_t used = counter_read(&server->counters.sessions_memory);

    /* Lanes matter more, so inboxes get smaller well before they do. */
    uint32_t allowed = used + WIRE_INBOX_SIZE < limit / 32      ? WIRE_INBOX_SIZE
                       : used + WIRE_INBOX_SIZE / 4 < limit / 6 ? WIRE_INBOX_SIZE / 4
                                                                : 0;
    uint32_t size = MIN(wanted, allowed);

    return server_charge(server, size) ? size : 0;
}

#include "daemon/replicate/peer.h"

/* How often a busy session is asked for more than its replies, which takes system calls. */
#define THOROUGH_NS NS_PER_MS

static struct peer *peer_of(struct session_sink *sink)
{
    return CONTAINER_OF(sink, struct peer, sink);
}

static void complete(struct session_sink *sink, struct op_queue *ops, size_t count)
{
    (void)count;
    for (kvd_op *op; (op = op_queue_pop(ops));)
        peer_of(sink)->returned(peer_of(sink), call_of(op), true);
}

static void abandon(struct session_sink *sink, kvd_op *op, enum op_reach reach)
{
    (void)reach;
    peer_of(sink)->returned(peer_of(sink), call_of(op), false);
}

static enum status admit(struct session_sink *sink, const struct dialed *connection,
                         struct error *err)
{
    const char *name = connection->welcome.members.names[connection->welcome.node];

    if (strcmp(name, peer_of(sink)->name) == 0)
        return STATUS_OK;
    return FAIL(err, STATUS_WRONG_OWNER,
                "its address leads to the node %s; give each node an advertise of its own", name);
}

static void ended(struct session_sink *sink, const struct session_end *end)
{
    peer_of(sink)->ended = true;
    peer_of(sink)->cause = end->cause;
}

static void note_news(struct watch *watch, uint32_t events)
{
    (void)events;
    CONTAINER_OF(watch, struct peer, watch)->has_news = true;
}

static bool watch(struct session_sink *sink, int fd, uint32_t before, uint32_t events)
{
    struct peer *peer = peer_of(sink);
    struct error ignored;

    (void)before;
    peer->watch.fd = fd;
    if (events != 0)
        return loop_watch(peer->loop, &peer->watch, events, &ignored) == STATUS_OK;
    loop_unwatch(peer->loop, &peer->watch);
    return true;
}

enum status peer_open_group(struct session_group *group, struct environment *environment,
                            const struct credentials *credentials, struct error *err)
{
    *group = (struct session_group){.environment = environment,
                                    .credentials = *credentials,
                                    .buffers = buffers_open(),
                                    .wanted = SIZE_MAX};
    group->credentials.is_member = true;
    return group->buffers ? STATUS_OK
                          : FAIL(err, STATUS_NO_MEMORY, "no memory for the links to other nodes");
}

void peer_dial(struct peer *peer, const struct slot_member *member)
{
    struct target target = {.has_answered = true};

    peer->sink = (struct session_sink){complete, abandon, admit, ended, watch};
    peer->watch.ready = note_news;
    peer->due_ns = 0;
    memcpy(peer->name, member->name, sizeof peer->name);
    memcpy(target.name, member->name, sizeof target.name);
    peer->ended = address_parse(member->address, &target.address, &peer->cause) != STATUS_OK;
    if (target.address.transport == TRANSPORT_ANY ||
        peer->group->credentials.transport == TRANSPORT_TLS)
        target.address.transport = peer->group->credentials.transport;
    peer->ended = peer->ended || client_session_open(peer->group, &peer->sink, &target,
                                                     &peer->session, &peer->cause) != STATUS_OK;
}

void peer_close(struct peer *peer)
{
    client_session_close(peer->session, false);
    peer->session = NULL;
    peer->ended = peer->has_news = false;
    peer->due_ns = NEVER;
}

void peer_submit(struct peer *peer, struct call *call)
{
    if (peer->due_ns == NEVER) /* it was idle, and has a deadline again */
        peer->due_ns = 0;
    client_session_submit_call(peer->session, call);
}

bool peer_poll(struct peer *peer, uint64_t now_ns)
{
    struct client_session *session = peer->session;
    bool runs_timers = now_ns >= peer->due_ns || peer->has_news || peer->group->environment;

    if (!runs_timers && peer->due_ns == NEVER)
        return false;
    runs_timers |= now_ns - peer->thorough_ns >= THOROUGH_NS;
    peer->has_news = false;
    client_session_disarm(session);
    client_session_send(session, SEND_ALL);

    bool arrived = client_session_receive(session, runs_timers);
    if (arrived)
        client_session_send(session, SEND_ALL);
    if (runs_timers) {
        peer->thorough_ns = now_ns;
        peer->due_ns = client_session_run_timers(session, now_ns);
    }
    return arrived || peer->ended;
}

bool peer_arm(struct peer *peer)
{
    if (peer->due_ns != NEVER)
        peer->due_ns = client_session_arm(peer->session);
    return peer->due_ns != 0;
}

#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/front/engine/routing_private.h"

/* Polling takes system calls, so a busy worker does not go on with it for a member that is slow. */
#define POLL_FOR_NS (200 * NS_PER_US)

enum { TAKEN_AT_ONCE = 256 };

struct front_routing {
    struct front_worker *worker;
    struct router *router;
    struct poller poller;
    struct watch watch;
    bool armed;         /* the router has no work until its descriptor says so */
    uint64_t active_ns; /* when an operation last started or came back */
    char cause[FRONT_MAX_CAUSE + 1];
};

static void take_back(struct front_worker *worker, const kvd_op *call)
{
    struct front_calls *calls = call->context;

    if (--calls->pending > 0)
        return;

    bool has_all = calls->sender->collect(calls->sender);
    ASSERT(has_all);
    front_wake(worker, calls->sender);
}

static bool arm(struct poller *poller)
{
    struct front_routing *routing = CONTAINER_OF(poller, struct front_routing, poller);

    routing->armed = routing->armed || router_arm(routing->router);
    return routing->armed;
}

/* This also sends what the senders have started since the last turn. */
static bool poll_router(struct poller *poller)
{
    struct front_routing *routing = CONTAINER_OF(poller, struct front_routing, poller);
    struct front_worker *worker = routing->worker;
    kvd_op *done[TAKEN_AT_ONCE];

    if (routing->armed)
        return false;

    size_t count = router_poll(routing->router, done, COUNT_OF(done), 0);
    if (count == 0) {
        if (front_now_ns(worker) - routing->active_ns > POLL_FOR_NS)
            arm(poller);
        return false;
    }
    routing->active_ns = front_now_ns(worker);
    front_read_clock(worker);
    for (size_t i = 0; i < count; i++)
        take_back(worker, done[i]);
    return true;
}

static void take_news(struct watch *watch, uint32_t events)
{
    (void)events;
    CONTAINER_OF(watch, struct front_routing, watch)->armed = false;
}

enum status front_routing_open(struct front_worker *worker, struct error *err)
{
    struct front_routing *routing = calloc(1, sizeof *routing);

    if (!routing)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a front's router");
    enum status status = front_open_router(worker->context.front, &worker->host->server->keyring,
                                           &routing->router, err);
    if (status != STATUS_OK)
        goto free_routing;

    routing->watch = (struct watch){.ready = take_news, .fd = router_fd(routing->router)};
    status = loop_watch(&worker->host->loop, &routing->watch, EPOLLIN, err);
    if (status != STATUS_OK)
        goto close_router;
    routing->worker = worker;
    routing->armed = true;
    routing->poller = (struct poller){.poll = poll_router, .arm = arm};
    worker_add_poller(worker->host, &routing->poller);
    worker->host->sockets++;
    worker->routing = routing;
    return STATUS_OK;

close_router:
    router_close(routing->router);
free_routing:
    free(routing);
    return status;
}

void front_routing_close(struct front_worker *worker)
{
    struct front_routing *routing = worker->routing;

    if (!routing)
        return;
    worker->host->sockets--;
    list_remove(&routing->poller.listed);
    loop_unwatch(&worker->host->loop, &routing->watch);
    router_close(routing->router);
    free(routing);
    worker->routing = NULL;
}

static uint16_t flags_of(const struct wire_op *op)
{
    /* A put clears the marks unless it has some, and the router is fastest without them. */
    bool with_marks = op->code == OP_GET || op->code == OP_STAT ||
                      ((op->options & OP_FLAGS) && (op->code == OP_TOUCH || op->marks != 0));

    return (uint16_t)((op->options & OP_IF_ABSENT ? KVD_IF_ABSENT : 0) |
                      (op->options & OP_IF_PRESENT ? KVD_IF_PRESENT : 0) |
                      (op->options & OP_IF_VERSION ? KVD_IF_VERSION : 0) |
                      (op->options & OP_KEEP_EXPIRY ? KVD_KEEP_EXPIRY : 0) |
                      (op->code == OP_GET ? KVD_DETAILS : 0) | (with_marks ? CALL_WITH_MARKS : 0));
}

void front_route(struct front_worker *worker, struct front_calls *calls, kvd_op *call,
                 const struct wire_op *op, kvd_piece room)
{
    static const uint8_t types[] = {[OP_GET] = KVD_GET,
                                    [OP_PUT] = KVD_PUT,
                                    [OP_DELETE] = KVD_DELETE,
                                    [OP_STAT] = KVD_STAT,
                                    [OP_TOUCH] = KVD_TOUCH};
    struct front_routing *routing = worker->routing;
    bool puts = op->code == OP_PUT;

    ASSERT_CHECKED(op->code >= OP_GET && op->code <= OP_TOUCH && !(op->options & OP_TTL));
    /* A protocol leaves unset the fields that the operation's options do not name. */
    *call = (kvd_op){.type = types[op->code],
                     .flags = flags_of(op),
                     .key = op->key.data,
                     .key_size = op->key.size,
                     .value = puts ? (void *)op->value.data : room.data,
                     .size = puts ? op->value.size : room.size,
                     .context = calls,
                     .user_flags = op->options & OP_FLAGS ? op->flags : 0,
                     .number = op->options & OP_FLAGS ? op->marks : 0,
                     .expires_at_ms = op->options & OP_EXPIRES_AT ? op->expires_at_ms : 0,
                     .if_version = op->options & OP_IF_VERSION ? op->if_version : 0};
    calls->pending++;
    routing->armed = false;
    routing->active_ns = front_now_ns(worker);
    router_submit(routing->router, &call, 1);
}

struct wire_reply front_reply_of(const kvd_op *call)
{
    if (call->status != KVD_OK && call->status != KVD_BUFFER_TOO_SMALL)
        return (struct wire_reply){.status = (enum status)call->status};
    if (call->type != KVD_GET && call->type != KVD_STAT)
        return (struct wire_reply){.fields = REPLY_VERSION, .version = call->version};

    bool has_value = call->type == KVD_GET && call->status == KVD_OK;
    return (struct wire_reply){.fields = REPLY_VERSION | REPLY_SIZE | REPLY_DETAILS,
                               .marks = (uint8_t)call->number,
                               .size = (uint32_t)call->value_size,
                               .flags = call->user_flags,
                               .version = call->version,
                               .expires_at_ms = call->expires_at_ms,
                               .payload = bytes_of(call->value, has_value ? call->value_size : 0)};
}

/* No connection has a write of a key under way behind its own read of it, so a repeat is safe. */
bool front_must_repeat(const struct front_worker *worker, const kvd_op *call)
{
    return call->status == KVD_UNAVAILABLE && router_was_overtaken(worker->routing->router, call);
}

const char *front_routing_cause(struct front_worker *worker, const struct error *err)
{
    char *cause = worker->routing->cause;
    size_t size = strnlen(err->text, FRONT_MAX_CAUSE);

    if (err->status == STATUS_OK)
        return NULL;
    /* Parts of the text come from other hosts, and must not end the answer's line. */
    for (size_t i = 0; i < size; i++)
        cause[i] = (char)((uint8_t)err->text[i] < ' ' ? ' ' : err->text[i]);
    cause[size] = '\0';
    return cause;
}

const char *front_routing_explain(struct front_worker *worker, const kvd_op *call)
{
    struct error err;

    router_explain(worker->routing->router, call, &err);
    return front_routing_cause(worker, &err);
}

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/front/engine/connection_private.h"
#include "daemon/front/engine/walker_private.h"

enum {
    MAX_UNSENT = 128 << 10, /* no round starts while the output holds more than this */
    /* Ending a watch and starting it again takes two system calls, and most waits are short. */
    MAX_IGNORED_EVENTS = 8,
    MAX_STARVING_MS = 10000 /* how long a request may wait for memory */
};

static const char *protocol_name(const struct front_connection *connection)
{
    return connection->batch.worker->context.front->config.name;
}

static size_t connection_size(const struct front *front)
{
    return sizeof(struct front_connection) +
           (front->routed ? sizeof(struct front_routed_round) : 0);
}

void front_connection_close(struct front_connection *connection)
{
    struct front_worker *worker = connection->batch.worker;
    struct front *front = worker->context.front;

    if (connection->activity == FRONT_AWAITS_STORE && !front->closing)
        list_remove(&connection->sender.listed);
    ASSERT(front->closing || list_is_empty(&connection->sender.listed));
    loop_unwatch(&worker->host->loop, &connection->watch);
    list_remove(&connection->listed);
    list_remove(&connection->swept);
    front_buffer_close(&connection->batch.in);
    front_buffer_close(&connection->batch.out);
    front_walk_close(connection->slow_run.walk);
    worker->host->sockets--;
    worker->connection_count--;
    counter_add_shared(front->config.open_connections, -1);
    server_refund(front->server, connection_size(front));
    server_dismiss(front->server);
    close(connection->watch.fd);
    free(connection);
}

void front_connection_wake(struct front_connection *connection)
{
    connection->activity = FRONT_BUSY;
    front_wake(connection->batch.worker, &connection->sender);
}

/* Starts to wait. If that fails, the connection is closed, so do not touch it afterwards. */
static void await(struct front_connection *connection, enum front_activity activity)
{
    uint32_t events = activity == FRONT_AWAITS_INPUT    ? EPOLLIN
                      : activity == FRONT_AWAITS_OUTPUT ? EPOLLOUT
                                                        : 0;
    struct error err;

    connection->activity = activity;
    connection->ignored_events = 0;
    if (UNLIKELY(front_batch_is_grown(&connection->batch) || activity == FRONT_AWAITS_MEMORY))
        front_sweep_join(connection);
    if (connection->watch.events != events &&
        loop_watch(&connection->batch.worker->host->loop, &connection->watch, events, &err) !=
            STATUS_OK) {
        log_warning("closed the %s client %s: %s", protocol_name(connection), connection->peer,
                    err.text);
        front_connection_close(connection);
    }
}

/* Returns whether all output that may leave has. If not, the connection waits or is closed. */
static bool send_output(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;
    struct front_context *context = &batch->worker->context;
    struct bytes output = front_buffer_contents(&batch->out);

    if (UNLIKELY(batch->marks.any))
        output.size = batch->marks.free_bytes;
    if (output.size == 0)
        return true;

    ssize_t sent = send(connection->watch.fd, output.data, output.size, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) {
        front_connection_close(connection);
        return false;
    }
    if (sent > 0) {
        front_buffer_take(&batch->out, (size_t)sent);
        batch->marks.free_bytes = output.size - (size_t)sent;
        context->traffic.bytes_written += (size_t)sent;
        meter_out(&connection->meter, (size_t)sent);
        connection->active_ns = front_now_ns(batch->worker);
    }
    if ((size_t)sent == output.size)
        return true;
    await(connection, FRONT_AWAITS_OUTPUT);
    return false;
}

enum room { ROOM_MADE, ROOM_AWAITED, ROOM_DENIED };

static enum room make_room(struct front_connection *connection, struct front_buffer *buffer,
                           size_t room)
{
    uint64_t now_ns = front_now_ns(connection->batch.worker);

    if (front_buffer_reserve(buffer, room)) {
        /* The time spent waiting for memory must not count as a stall of the client. */
        if (connection->starved_ns != 0)
            connection->active_ns = now_ns;
        connection->starved_ns = 0;
        return ROOM_MADE;
    }
    if (connection->starved_ns == 0)
        connection->starved_ns = now_ns;

    size_t size = front_buffer_size(buffer) + room;
    if (size <= buffer->budget->limit &&
        now_ns < connection->starved_ns + MAX_STARVING_MS * NS_PER_MS) {
        if (buffer == &connection->batch.out)
            connection->batch.worker->context.front->answer_shortage_ns = now_ns;
        await(connection, FRONT_AWAITS_MEMORY);
        return ROOM_AWAITED;
    }
    log_warning("refused a request of the %s client %s: it needs a buffer of %zu bytes, and all "
                "such buffers may take half of sessions.memory; raise sessions.memory",
                protocol_name(connection), connection->peer, size);
    connection->starved_ns = 0;
    return ROOM_DENIED;
}

/* Every whole request that has come is answered, and the answers are sent. */
static void await_request(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;
    bool needs_value = batch->stop.verdict == FRONT_NEEDS_VALUE;

    if (batch->stop.verdict == FRONT_ENDS) {
        if (batch->parser.fault)
            log_info("closed the %s client %s: %s", protocol_name(connection), connection->peer,
                     batch->parser.fault);
        front_connection_close(connection);
        return;
    }

    ASSERT(!needs_value || batch->stop.size > front_buffer_size(&batch->in));
    enum room room =
        make_room(connection, &batch->in,
                  needs_value ? batch->stop.size - front_buffer_size(&batch->in) : FRONT_MIN_READ);
    if (room == ROOM_MADE) {
        await(connection, FRONT_AWAITS_INPUT);
    } else if (room == ROOM_DENIED && needs_value) {
        front_batch_refuse_value(batch);
        front_connection_wake(connection);
    } else if (room == ROOM_DENIED) {
        front_connection_close(connection);
    }
}

/* Returns whether the output has room for a round. If not, the connection waits or is closed. */
static bool prepare_output(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;
    size_t room = MAX(connection->room_wanted, FRONT_INLINE_ANSWER);

    if (front_buffer_size(&batch->out) >= MAX_UNSENT || !front_buffer_reserve(&batch->out, room)) {
        if (!send_output(connection))
            return false;

        enum room made = make_room(connection, &batch->out, room);
        if (made == ROOM_AWAITED)
            return false;
        if (made == ROOM_DENIED)
            front_batch_fail_first(batch, STATUS_NO_MEMORY);
    }
    connection->room_wanted = 0;
    connection->starved_ns = 0;
    return true;
}

static void end_slow_request(struct front_slow *slow)
{
    struct front_slow_run *run = front_run_of(slow);
    struct front_connection *connection = CONTAINER_OF(run, struct front_connection, slow_run);

    connection->room_wanted = run->room_wanted;
    if (run->deferred)
        connection->batch.delay = FRONT_DEFERRED;
    else if (run->room_wanted == 0 && !run->after_pause)
        front_batch_end_first(&connection->batch, slow->status);
    front_connection_wake(connection);
}

static void start_slow_request(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;
    struct front_slow_run *run = &connection->slow_run;

    run->slow.request = front_batch_first(batch);
    run->protocol = batch->protocol;
    run->out = &batch->out;
    run->marks = &batch->marks;
    run->origin = batch->worker;
    run->size_seen = batch->entries[batch->answered].size;
    run->done = end_slow_request;
    front_slow_start(run);
}

/* Sends the answers that need not wait, and then waits. The socket's watch stays as it is. */
static void await_store(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;

    if (!send_output(connection))
        return;
    if (connection->stalled_ns == 0)
        connection->stalled_ns = front_now_ns(batch->worker);
    connection->activity = FRONT_AWAITS_STORE;
    if (front_sweep_stalled(connection))
        return;
    front_sweep_join(connection);
    if (batch->marks.any) {
        front_await_settling(batch->worker, &connection->sender);
    } else {
        batch->delay = FRONT_PAUSED;
        front_await_retry(batch->worker, &connection->sender);
    }
}

/* Returns whether the connection may go on. If not, it waits or has been closed. */
static bool pass_delay(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;

    connection->activity = FRONT_BUSY;
    if (!front_marks_settle(&batch->marks, batch->worker) || batch->delay == FRONT_DEFERRED) {
        await_store(connection);
        return false;
    }
    /* The time spent waiting for the store must not count as a stall of the client. */
    connection->active_ns = front_now_ns(batch->worker);
    batch->delay = batch->delay == FRONT_PAUSED ? FRONT_RETRYING : FRONT_NO_DELAY;
    if (batch->delay == FRONT_NO_DELAY)
        connection->stalled_ns = 0;
    return true;
}

static bool resume(struct front_sender *sender)
{
    struct front_connection *connection = CONTAINER_OF(sender, struct front_connection, sender);
    struct front_batch *batch = &connection->batch;

    if (UNLIKELY(batch->marks.any || batch->delay != FRONT_NO_DELAY)) {
        if (batch->marks.any && !front_marks_watch(&batch->marks, batch->worker))
            return false;
        if (!pass_delay(connection))
            return true;
    }
    if (batch->broken && !front_batch_mend(batch)) {
        if (send_output(connection))
            front_connection_close(connection);
        return true;
    }
    if (connection->slow_run.after_pause) {
        if (send_output(connection))
            front_slow_go_on(&connection->slow_run);
        return true;
    }
    if (front_batch_is_empty(batch) && !front_batch_parse(batch)) {
        if (send_output(connection))
            await_request(connection);
        return true;
    }
    if (!prepare_output(connection))
        return true;

    enum front_round round = front_batch_send(batch);
    /* A routed round waits in no list, so that a slow member holds up no other connection. */
    if (round == FRONT_ROUND_SENT && !batch->routed)
        front_await_replies(batch->worker, sender);
    else if (round == FRONT_ROUND_ANSWERED)
        front_connection_wake(connection);
    else if (round == FRONT_ROUND_SLOW)
        start_slow_request(connection);
    return round != FRONT_ROUND_RING_FULL;
}

static bool collect(struct front_sender *sender)
{
    return front_batch_collect(&CONTAINER_OF(sender, struct front_connection, sender)->batch);
}

static void receive_input(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;
    struct front_context *context = &batch->worker->context;
    uint8_t *room = front_buffer_room(&batch->in);
    size_t room_size = batch->in.capacity - batch->in.end;

    /* A read of no bytes would look like the client's hang-up. */
    ASSERT(room_size > 0 && front_batch_is_empty(batch));
    ssize_t size = recv(connection->watch.fd, room, room_size, 0);
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (size <= 0) {
        front_connection_close(connection);
        return;
    }
    if (!batch->protocol)
        batch->protocol = context->front->config.choose(room[0]);
    front_batch_add_input(batch, room + size);
    context->traffic.bytes_read += (size_t)size;
    meter_in(&connection->meter, (size_t)size);
    connection->active_ns = context->front->server->config.now_ns();
    front_connection_wake(connection);
}

static void take_event(struct watch *watch, uint32_t events)
{
    struct front_connection *connection = CONTAINER_OF(watch, struct front_connection, watch);

    (void)events; /* the next call on the socket finds an error or a hang-up */
    if (connection->activity == FRONT_AWAITS_INPUT)
        receive_input(connection);
    else if (connection->activity == FRONT_AWAITS_OUTPUT)
        front_connection_wake(connection);
    else if (++connection->ignored_events > MAX_IGNORED_EVENTS)
        loop_unwatch(&connection->batch.worker->host->loop, watch);
}

static void add_connections(struct client_lister *lister, struct client_list *list)
{
    struct front_worker *worker = CONTAINER_OF(lister, struct front_worker, lister);
    const struct front *front = worker->context.front;

    LIST_EACH (node, &worker->connections) {
        const struct front_connection *at = CONTAINER_OF(node, struct front_connection, listed);
        if (!client_list_wants(list, at->serial, front->user))
            continue;

        struct session_row row = {.age_ms =
                                      (front->server->config.now_ns() - at->opened_ns) / NS_PER_MS,
                                  .ops = at->batch.requests,
                                  .bytes_in = at->meter.bytes_in,
                                  .bytes_out = at->meter.bytes_out};
        snprintf(row.address, sizeof row.address, "%s", at->peer);
        memcpy(row.user, front->user->name, sizeof row.user);
        snprintf(row.link, sizeof row.link, "%s", front->config.name);
        client_list_add(list, at->serial, &row);
    }
}

static void adopt(struct job *job)
{
    struct front_connection *connection = CONTAINER_OF(job, struct front_connection, adopt);
    struct front_worker *worker = connection->batch.worker;

    list_append(&worker->connections, &connection->listed);
    connection->serial = ++worker->last_serial;
    connection->opened_ns = worker->context.front->server->config.now_ns();
    connection->meter.network = &worker->host->counters;
    worker->lister.add_all = add_connections;
    worker->host->lister = &worker->lister;
    worker->host->sockets++;
    worker->context.traffic.connections++;
    connection->active_ns = front_now_ns(worker);
    await(connection, FRONT_AWAITS_INPUT);
}

static struct front_connection *allocate(struct server *server, size_t size)
{
    if (!server_admit(server))
        return NULL;
    if (server_charge(server, size)) {
        struct front_connection *connection = malloc(size);

        if (connection)
            return connection;
        server_refund(server, size);
    }
    server_dismiss(server);
    return NULL;
}

bool front_connection_open(struct front_worker *worker, int fd, const char *peer,
                           const char *listen_address)
{
    struct front *front = worker->context.front;
    struct front_connection *connection = allocate(front->server, connection_size(front));

    if (!connection)
        return false;
    /* The buffers' pages stay untouched until they are needed. */
    memset(connection, 0, offsetof(struct front_connection, in));
    connection->watch = (struct watch){.ready = take_event, .fd = fd};
    front_sender_init(&connection->sender, resume, collect);
    connection->adopt.run = adopt;
    connection->listen_address = listen_address;
    snprintf(connection->peer, sizeof connection->peer, "%s", peer);
    list_init(&connection->swept);
    connection->batch.worker = worker;
    connection->batch.parser.context = &worker->context;
    front_buffer_init(&connection->batch.in, connection->in, &front->budget);
    connection->batch.in.is_input = true;
    front_buffer_init(&connection->batch.out, connection->out, &front->budget);
    if (front->routed) {
        connection->batch.routed = connection->routed;
        front_round_init(connection->routed, worker, &connection->sender);
    }

    worker->connection_count++;
    counter_add_shared(front->config.open_connections, 1);
    loop_post(&worker->host->loop, &connection->adopt);
    return true;
}

void front_each_client(struct front_context *context,
                       void (*visit)(void *argument, const struct front_client *client),
                       void *argument)
{
    struct front_worker *worker = front_worker_of(context);
    uint64_t now_ns = front_now_ns(worker);

    LIST_EACH (node, &worker->connections) {
        const struct front_connection *connection =
            CONTAINER_OF(node, struct front_connection, listed);
        struct front_client client = {.fd = connection->watch.fd,
                                      .peer = connection->peer,
                                      .listen_address = connection->listen_address,
                                      .activity = connection->activity,
                                      .idle_ms = (now_ns - MIN(connection->active_ns, now_ns)) /
                                                 NS_PER_MS};

        visit(argument, &client);
    }
}

#include "daemon/front/memcached/connection.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/front/memcached/parse.h"
#include "daemon/front/memcached/sweep.h"

enum {
    MAX_UNSENT = 128 << 10, /* with more output than this, no round starts */
    MIN_READ = 4096,
    MAX_NAGS = 8,           /* then the watch ends for now; most commands are done sooner */
    MAX_STARVING_MS = 10000 /* that a request waits for memory */
};

void mc_connection_close(struct mc_connection *connection)
{
    struct mc_batch *batch = &connection->batch;
    struct mc_home *home = batch->home;
    struct server *server = home->front->server;

    loop_unwatch(&home->worker->loop, &connection->watch);
    list_remove(&connection->listed);
    list_remove(&connection->swept);
    mc_buffer_take(&batch->in, mc_buffer_size(&batch->in));
    mc_buffer_take(&batch->out, mc_buffer_size(&batch->out));
    mc_buffer_trim(&batch->in);
    mc_buffer_trim(&batch->out);
    home->worker->sockets--;
    home->connection_count--;
    counter_add_shared(&server->counters.sessions_memcached, -1);
    server_refund(server, sizeof *connection);
    server_dismiss(server);
    close(connection->watch.fd);
    free(connection);
}

void mc_connection_wake(struct mc_connection *connection)
{
    connection->state = MC_BUSY;
    mc_home_wake(connection->batch.home, &connection->waiter);
}

/* The connection may be gone afterwards. */
static void await(struct mc_connection *connection, enum mc_state state)
{
    uint32_t events = state == MC_AWAITS_INPUT ? EPOLLIN : state == MC_AWAITS_OUTPUT ? EPOLLOUT : 0;
    struct error err;

    connection->state = state;
    connection->nags = 0;
    if (UNLIKELY(mc_batch_is_grown(&connection->batch) || state == MC_AWAITS_MEMORY))
        mc_sweep_join(connection);
    if (connection->watch.events != events &&
        loop_watch(&connection->batch.home->worker->loop, &connection->watch, events, &err) !=
            STATUS_OK) {
        log_warning("closed the memcached client %s: %s", connection->peer, err.text);
        mc_connection_close(connection);
    }
}

/* Returns false if output is left, and then the connection waits or is gone. */
static bool send_output(struct mc_connection *connection)
{
    struct mc_batch *batch = &connection->batch;
    struct bytes output = mc_buffer_contents(&batch->out);

    if (output.size == 0)
        return true;

    ssize_t sent = send(connection->watch.fd, output.data, output.size, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) {
        mc_connection_close(connection);
        return false;
    }
    if (sent > 0) {
        mc_buffer_take(&batch->out, (size_t)sent);
        batch->home->counts.bytes_written += (size_t)sent;
        connection->active_ms = batch->home->now_ms;
    }
    if ((size_t)sent == output.size)
        return true;
    await(connection, MC_AWAITS_OUTPUT);
    return false;
}

enum room { ROOM_MADE, ROOM_AWAITED, ROOM_DENIED };

static enum room make_room(struct mc_connection *connection, struct mc_buffer *buffer, size_t room)
{
    const struct mc_home *home = connection->batch.home;

    if (mc_buffer_reserve(buffer, room)) {
        /* The wait for memory was not the client's silence. */
        if (connection->starved_ms != 0)
            connection->active_ms = home->now_ms;
        connection->starved_ms = 0;
        return ROOM_MADE;
    }
    if (connection->starved_ms == 0)
        connection->starved_ms = home->now_ms;

    size_t size = mc_buffer_size(buffer) + room;
    if (size <= buffer->budget->limit && home->now_ms < connection->starved_ms + MAX_STARVING_MS) {
        await(connection, MC_AWAITS_MEMORY);
        return ROOM_AWAITED;
    }
    log_warning("refused a request of the memcached client %s: it needs a buffer of %zu bytes, and "
                "all such buffers may take half of sessions.memory; raise sessions.memory",
                connection->peer, size);
    connection->starved_ms = 0;
    return ROOM_DENIED;
}

/* Everything that has come is answered, and the answers are sent. */
static void await_request(struct mc_connection *connection)
{
    struct mc_batch *batch = &connection->batch;
    bool lacks_value = batch->lack == MC_LACKS_VALUE;

    if (batch->lack == MC_ENDS_BY_LONG_LINE)
        log_info("closed the memcached client %s: its command line is too long", connection->peer);
    else if (batch->lack == MC_ENDS_BY_HTTP)
        log_info("closed the memcached client %s: it speaks HTTP", connection->peer);
    if (!lacks_value && batch->lack != MC_LACKS_LINE) {
        mc_connection_close(connection);
        return;
    }

    enum room room = make_room(connection, &batch->in,
                               lacks_value ? batch->needed - mc_buffer_size(&batch->in) : MIN_READ);
    if (room == ROOM_MADE) {
        await(connection, MC_AWAITS_INPUT);
    } else if (room == ROOM_DENIED && lacks_value) {
        mc_batch_refuse_value(batch);
        mc_connection_wake(connection);
    } else if (room == ROOM_DENIED) {
        mc_connection_close(connection);
    }
}

/* Returns whether the output has room for a round. If not, the connection waits or is gone. */
static bool prepare_output(struct mc_connection *connection)
{
    struct mc_batch *batch = &connection->batch;
    size_t room = MAX(connection->wanted, MC_INLINE_ANSWER);

    if (mc_buffer_size(&batch->out) >= MAX_UNSENT || !mc_buffer_reserve(&batch->out, room)) {
        if (!send_output(connection))
            return false;

        enum room made = make_room(connection, &batch->out, room);
        if (made == ROOM_AWAITED)
            return false;
        if (made == ROOM_DENIED)
            mc_batch_fail_first(batch, STATUS_NO_MEMORY);
    }
    connection->wanted = 0;
    connection->starved_ms = 0;
    return true;
}

static void end_errand(struct mc_errand *errand)
{
    struct mc_connection *connection = CONTAINER_OF(errand, struct mc_connection, errand);

    connection->wanted = errand->wanted;
    if (errand->wanted == 0)
        mc_batch_end_first(&connection->batch, errand->status);
    mc_connection_wake(connection);
}

static void start_errand(struct mc_connection *connection)
{
    struct mc_batch *batch = &connection->batch;

    connection->errand = (struct mc_errand){.request = mc_batch_first(batch),
                                            .out = &batch->out,
                                            .origin = batch->home,
                                            .at = batch->home,
                                            .done = end_errand};
    if (connection->errand.request->verb == MC_FLUSH)
        mc_flush_start(&connection->flush);
    else if (connection->errand.request->verb == MC_STATS)
        mc_stats_start(&connection->stats);
    else
        mc_task_start(&connection->task);
}

static bool resume(struct mc_waiter *waiter)
{
    struct mc_connection *connection = CONTAINER_OF(waiter, struct mc_connection, waiter);
    struct mc_batch *batch = &connection->batch;

    if (batch->broken) {
        if (send_output(connection))
            mc_connection_close(connection);
        return true;
    }
    if (mc_batch_is_empty(batch) && !mc_batch_parse(batch)) {
        if (send_output(connection))
            await_request(connection);
        return true;
    }
    if (!prepare_output(connection))
        return true;

    enum mc_round round = mc_batch_send(batch);
    if (round == MC_ROUND_SENT)
        mc_home_await(batch->home, waiter);
    else if (round == MC_ROUND_ANSWERED)
        mc_connection_wake(connection);
    else if (round == MC_ROUND_ERRAND)
        start_errand(connection);
    return round != MC_ROUND_RING_FULL;
}

static bool collect(struct mc_waiter *waiter)
{
    return mc_batch_collect(&CONTAINER_OF(waiter, struct mc_connection, waiter)->batch);
}

static void receive_input(struct mc_connection *connection)
{
    struct mc_buffer *in = &connection->batch.in;
    struct mc_home *home = connection->batch.home;
    uint8_t *room = mc_buffer_room(in);
    ssize_t size = recv(connection->watch.fd, room, in->capacity - in->end, 0);

    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (size > 0 && !connection->has_spoken && room[0] == MC_BINARY_MAGIC) {
        log_warning("closed the memcached client %s: it speaks the binary protocol, and kvd has "
                    "only the text protocol; switch the client to the text or meta protocol",
                    connection->peer);
        size = 0;
    }
    if (size <= 0) {
        mc_connection_close(connection);
        return;
    }
    mc_buffer_filled(in, room + size);
    home->counts.bytes_read += (size_t)size;
    connection->has_spoken = true;
    connection->active_ms = home->front->server->config.unix_ms();
    mc_connection_wake(connection);
}

static void take_event(struct watch *watch, uint32_t events)
{
    struct mc_connection *connection = CONTAINER_OF(watch, struct mc_connection, watch);

    (void)events; /* the next call on the socket finds an error or a hang-up */
    if (connection->state == MC_AWAITS_INPUT)
        receive_input(connection);
    else if (connection->state == MC_AWAITS_OUTPUT)
        mc_connection_wake(connection);
    else if (++connection->nags > MAX_NAGS)
        loop_unwatch(&connection->batch.home->worker->loop, watch);
}

static void adopt(struct job *job)
{
    struct mc_connection *connection = CONTAINER_OF(job, struct mc_connection, adopt);
    struct mc_home *home = connection->batch.home;

    list_append(&home->connections, &connection->listed);
    home->worker->sockets++;
    home->counts.total_connections++;
    connection->active_ms = home->front->server->config.unix_ms();
    await(connection, MC_AWAITS_INPUT);
}

static struct mc_connection *allocate(struct server *server)
{
    if (!server_admit(server))
        return NULL;
    if (server_charge(server, sizeof(struct mc_connection))) {
        struct mc_connection *connection = malloc(sizeof *connection);

        if (connection)
            return connection;
        server_refund(server, sizeof *connection);
    }
    server_dismiss(server);
    return NULL;
}

bool mc_connection_open(struct mc_home *home, int fd, const char *peer, const char *listen_address)
{
    struct mc_front *front = home->front;
    struct mc_connection *connection = allocate(front->server);

    if (!connection)
        return false;
    /* The buffers' pages stay untouched until they are needed. */
    memset(connection, 0, offsetof(struct mc_connection, in));
    connection->watch = (struct watch){.ready = take_event, .fd = fd};
    connection->waiter = (struct mc_waiter){.resume = resume, .collect = collect};
    connection->adopt.run = adopt;
    connection->listen_address = listen_address;
    snprintf(connection->peer, sizeof connection->peer, "%s", peer);
    list_init(&connection->swept);
    connection->batch.home = home;
    mc_buffer_init(&connection->batch.in, connection->in, &front->budget);
    mc_buffer_init(&connection->batch.out, connection->out, &front->budget);

    home->connection_count++;
    counter_add_shared(&front->server->counters.sessions_memcached, 1);
    loop_post(&home->worker->loop, &connection->adopt);
    return true;
}

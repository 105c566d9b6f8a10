/*
 * The CPU cost of the RDMA bulk path. A real worker and one real bulk thread serve gets or puts of
 * 64 KiB over a rail of the stand-in NIC. The client's frames are written and read on the worker's
 * thread, as a client with several rails would write them. Prints {"ops_per_s": ...}, where each
 * operation is one move.
 */
#include <stdio.h>
#include <stdlib.h>

#include "bench/stand_in_nic.h"
#include "client/kvbench/key.h"
#include "daemon/base/assert.h"
#include "daemon/base/log.h"
#include "daemon/link/in_process.h"
#include "daemon/link/verbs/rail.h"
#include "daemon/serve/topology.h"
#include "proto/base/clock.h"
#include "proto/link/requester.h"

enum { MOVE_SIZE = 64 << 10, KEYS = 1024, LANES = 4, MTU = 4096 };

/* One lane's client. Each of its holds always has a get or a put under way. */
struct feeder {
    struct session session;
    struct poller poller;
    struct requester requester;
    uint32_t idle; /* a bit for each hold that can start again */
    bool is_put[WIRE_HOLDS];
    uint8_t keys[WIRE_HOLDS][KEY_DIGITS];
};

static struct rail_table rails;
static bool only_puts;
static uint64_t started;
static _Atomic uint64_t moved;

static void start_move(struct move *move)
{
    rail_submit(&rails, move);
}

static const struct session_link memory_link = {.transport = TRANSPORT_RDMA,
                                                .park_ns = 60 * NS_PER_S,
                                                .open_lane = in_process_open_lane,
                                                .bulk.start_move = start_move};

static void append(struct feeder *feeder, uint32_t hold, struct wire_op op)
{
    op.options |= OP_HOLD;
    op.hold = (uint8_t)hold;
    if (op.code == OP_GET || op.code == OP_PUT)
        op.key = bytes_of(feeder->keys[hold], KEY_DIGITS);

    bool appended = requester_append(&feeder->requester, &op);
    ASSERT(appended);
}

/* Every key is put twice before any get, so that none is missing. */
static void start(struct feeder *feeder, uint32_t hold)
{
    uint8_t piece[PIECE_SIZE];

    feeder->is_put[hold] = only_puts || started < (uint64_t)2 * KEYS;
    key_format(feeder->keys[hold] + KEY_DIGITS, started++ % KEYS);
    piece_encode(piece, &(struct piece){.size = MOVE_SIZE});
    append(feeder, hold,
           (struct wire_op){.code = feeder->is_put[hold] ? OP_RESERVE : OP_GET,
                            .options = OP_NUMBER,
                            .number = MOVE_SIZE});
    append(feeder, hold,
           (struct wire_op){.code = OP_MOVE,
                            .options = OP_RANGE | OP_NUMBER | OP_VALUE | OP_FLAGS,
                            .value = bytes_of(piece, sizeof piece),
                            .number = hold,
                            .flags = rail_name(0, 0),
                            .length = MOVE_SIZE});
}

static void take_replies(struct feeder *feeder, struct bytes replies)
{
    struct wire_reply reply;

    for (size_t at = 0; at < replies.size;) {
        at += reply_decode(bytes_of(replies.data + at, replies.size - at), &reply);
        if (reply.status != STATUS_OK) {
            fprintf(stderr, "bulk_path: an operation failed: %s\n", status_text(reply.status));
            exit(1);
        }
        if (!(reply.fields & REPLY_MOVED))
            continue;
        uint32_t hold = (uint32_t)reply.number;
        append(feeder, hold, (struct wire_op){.code = feeder->is_put[hold] ? OP_PUT : OP_RELEASE});
        feeder->idle |= 1U << hold;
        atomic_store_explicit(&moved, moved + 1, memory_order_relaxed);
    }
}

static bool feed(struct poller *poller)
{
    struct feeder *feeder = CONTAINER_OF(poller, struct feeder, poller);
    struct requester *requester = &feeder->requester;
    uint8_t copy[RING_COLLECT_SIZE];
    struct group group;

    while (requester_peek(requester, copy, &group) == STATUS_OK) {
        take_replies(feeder, group.payload);
        requester_finish(requester, &group);
    }
    if (feeder->idle == 0)
        return false;
    EACH_BIT (hold, feeder->idle)
        start(feeder, hold);
    feeder->idle = 0;
    requester_seal(requester);
    while (requester_has_sealed(requester))
        requester_publish(requester);
    in_process_acknowledge(feeder->session.lanes[0], requester_give_ack(requester));
    return true;
}

static enum status open_feeder(struct feeder *feeder, struct server *server, struct error *err)
{
    struct session_config config = {
        .link = &memory_link, .owner = &server->control, .frame_size = MTU, .peer = "the feeder"};

    if (session_start(&feeder->session, server, &config, err) != STATUS_OK ||
        session_open_internal(&feeder->session, WIRE_MAX_REPLY_RING, err) != STATUS_OK)
        return err->status;
    requester_init(&feeder->requester, &feeder->session.lanes[0]->rings, feeder->session.id, 0,
                   REQUESTER_SHARED);
    feeder->idle = (1U << WIRE_HOLDS) - 1;
    feeder->poller.poll = feed;
    worker_add_poller(server->workers[0], &feeder->poller);
    return STATUS_OK;
}

static void adopt(void *rail)
{
    rail_adopt(rail);
}

/* The bulk thread starts on the caller's CPU. */
static enum status open_rail(struct server *server, struct error *err)
{
    static const struct port limits = {
        .context = &stand_in_nic, .max_queue = 4096, .max_message = 1 << 30, .max_reads_out = 16};
    static const struct verbs_message request = {
        .is_extended = true, .max_reads = 16, .max_message = 1 << 30};
    static struct settings settings;
    static struct server_port port;
    static struct server_link link = {.settings = &settings, .memlock_ports = 1, .ports = {&port}};
    static struct ibv_pd pd = {.context = &stand_in_nic};
    static struct nic nic = {.server_link = &link,
                             .port = &port,
                             .context = &stand_in_nic,
                             .pd = &pd,
                             .lock = PTHREAD_MUTEX_INITIALIZER};
    static struct rail_owner owner = {.nic = &nic, .table = &rails};
    struct rail *rail;
    struct qp_end end;

    link.server = server;
    owner.loop = owner.helper = &server->slow;
    rail_table_init(&rails, &link, 0);
    if (bulk_thread_start(&port.bulk, -1, err) != STATUS_OK ||
        rail_open(&owner, &limits, &(struct path){.mtu = MTU}, &request, &rail, &end, err))
        return err->status;
    /* The stand-in pins nothing, so the memlock limit must not send its moves through staging. */
    nic.mover->host.allowance = SIZE_MAX;
    for (size_t i = 0; i < nic.mover->host.count; i++)
        chunks_register_now(&nic.mover->host, i);
    loop_call(&port.bulk.loop, adopt, rail);
    return STATUS_OK;
}

static void rest(double seconds)
{
    uint64_t ns = (uint64_t)(seconds * (double)NS_PER_S);

    nanosleep(&(struct timespec){(time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S)}, NULL);
}

int main(int argc, char **argv)
{
    static struct feeder feeders[LANES];
    struct server_config config = {
        .memory = 256 << 20, .workers = 1, .max_sessions = LANES, .sessions_memory = 1 << 30};
    struct server *server;
    struct error err;

    if (argc != 5) {
        fputs("usage: bulk_path SECONDS WORKER_CPU BULK_CPU get|put\n", stderr);
        return 2;
    }
    log_set_level(LOG_LEVEL_ERROR);
    only_puts = strcmp(argv[4], "put") == 0;
    CPU_SET(strtoul(argv[2], NULL, 10), &config.cpus);
    enum status status = members_add(&config.members, "node", &err);
    if (status == STATUS_OK)
        status = server_open(&config, &server, &err);
    for (size_t i = 0; i < LANES && status == STATUS_OK; i++)
        status = open_feeder(&feeders[i], server, &err);
    topology_enter((int)strtol(argv[3], NULL, 10), 0);
    if (status != STATUS_OK || open_rail(server, &err) != STATUS_OK ||
        server_start(server, &err) != STATUS_OK) {
        fprintf(stderr, "bulk_path: %s\n", err.text);
        return 1;
    }
    loop_wake(&server->workers[0]->loop);
    rest(0.1);

    uint64_t start_ns = clock_now_ns();
    uint64_t before = moved;
    rest(strtod(argv[1], NULL));
    printf("{\"ops_per_s\": %.0f}\n",
           (double)(moved - before) * (double)NS_PER_S / (double)(clock_now_ns() - start_ns));
    /* The threads are still at work, so no destructor may run. */
    fflush(stdout);
    quick_exit(0);
}

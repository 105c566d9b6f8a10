/*
 * The CPU cost of a worker's RDMA path: checksummed frames of a 1024-byte MTU, the reply cache, and
 * a copy of each reply into a send queue. The link is only memory, and another thread plays both
 * NIC and client, with the standard load. Prints {"ops_per_s": ...}.
 *
 * The load is `full` frames from one session, or `lone` operations from many sessions, each with
 * one in flight. `lone-unchecked` leaves out the checksums and the copy, as shared memory does.
 */
#include <stdio.h>
#include <stdlib.h>

#include "client/kvbench/key.h"
#include "client/kvbench/random.h"
#include "daemon/base/log.h"
#include "daemon/link/in_process.h"
#include "daemon/serve/server.h"
#include "daemon/serve/topology.h"
#include "proto/link/packer.h"

enum { MTU = 1024, SEND_QUEUE = 64, DEPTH = 256, VALUE_SIZE = 32, READS_PERCENT = 95 };
enum { MOST_FRAMES = WIRE_MAX_REQUEST_RING / MTU, LONE_SESSIONS = 128, WAITS_A_WAKE = 4096 };

static uint8_t send_queue[SEND_QUEUE][MTU];

struct feeder {
    struct session session;
    /* The last reply's sequence number, and above it its ack. */
    _Alignas(CACHE_LINE) _Atomic uint64_t last_reply;
    _Alignas(CACHE_LINE) struct packer requests;
    uint32_t published;
    uint64_t keys;
    uint64_t random;
    uint64_t sent;
    uint64_t waits;                     /* looks at the lane since it last had all its replies */
    uint64_t sent_through[MOST_FRAMES]; /* operations, by frame */
};

static void open_lane(struct session *session, struct lane *lane)
{
    in_process_open_lane(session, lane);
    lane->rings.signals = NULL;
}

static void stop(struct session *session)
{
    (void)session;
}

static void show_reply(struct lane *lane, struct bytes frame)
{
    struct frame_header header = frame_read_header(frame.data);

    atomic_store_explicit(&CONTAINER_OF(lane->session, struct feeder, session)->last_reply,
                          (uint64_t)header.ack << 32 | header.seq, memory_order_release);
}

static void send_reply(struct lane *lane, struct bytes frame)
{
    static uint32_t sent;

    memcpy(send_queue[sent++ % SEND_QUEUE], frame.data, frame.size);
    __asm__ volatile("" : : "r"(send_queue) : "memory");
    show_reply(lane, frame);
}

static struct session_link memory_link = {.transport = TRANSPORT_RDMA,
                                          .lossy = true,
                                          .park_ns = 60 * NS_PER_S,
                                          .open_lane = open_lane,
                                          .stop = stop,
                                          .destroy = in_process_free_lanes,
                                          .send_reply = send_reply};

/* False if the open frame has no room for it. */
static bool write_op(struct packer *requests, uint64_t key, bool put)
{
    size_t key_end = OP_HEAD_SIZE + (put ? sizeof(uint16_t) : 0) + KEY_DIGITS;
    size_t size = key_end + (put ? VALUE_SIZE : 0);
    uint8_t *at = requests->at;

    if (size > packer_room(requests))
        return false;
    store_u32(at, put ? op_head(OP_PUT, KEY_DIGITS, OP_VALUE) : op_head(OP_GET, KEY_DIGITS, 0));
    store_u16(at + OP_HEAD_SIZE, VALUE_SIZE);
    key_format(at + key_end, key);
    if (put)
        memset(at + key_end, 'v', VALUE_SIZE);
    requests->at += size;
    return true;
}

/* Sends a frame if the window has room. Returns the operations that have been answered. */
static uint64_t feed(struct feeder *feeder, bool loading, bool lone)
{
    struct packer *requests = &feeder->requests;
    uint64_t reply = atomic_load_explicit(&feeder->last_reply, memory_order_acquire);

    packer_take_ack(requests, (uint32_t)(reply >> 32), feeder->published);
    uint64_t answered = feeder->sent_through[requests->acked % MOST_FRAMES];
    /* On a crowded CPU the worker parks such a link's lanes early, and expects to be woken. */
    feeder->waits = answered == feeder->sent ? 0 : feeder->waits + 1;
    if (!memory_link.lossy && feeder->waits % WAITS_A_WAKE == WAITS_A_WAKE - 1)
        lane_wake(feeder->session.lanes[0]);
    if (feeder->sent - answered > (lone ? 0 : DEPTH - MTU / (OP_HEAD_SIZE + KEY_DIGITS)) ||
        !packer_reserve(requests, 1, (uint32_t)reply))
        return answered;

    for (; !lone || feeder->sent == answered; feeder->sent++) {
        uint64_t word = random_next(&feeder->random);
        uint64_t key = loading ? feeder->sent % feeder->keys : random_below(word, feeder->keys);

        if (!write_op(requests, key, loading || word % 100 >= READS_PERCENT))
            break;
    }
    packer_seal(requests, (uint32_t)reply);
    packer_publish(requests, ++feeder->published);
    feeder->sent_through[feeder->published % MOST_FRAMES] = feeder->sent;
    return answered;
}

static double measure(struct feeder *feeders, size_t count, uint64_t keys, double seconds)
{
    uint64_t loaded = 0;

    for (size_t i = 0; i < count; i++) {
        struct lane *lane = feeders[i].session.lanes[0];

        feeders[i].keys = keys;
        feeders[i].random = (uint64_t)i << 32;
        packer_init(&feeders[i].requests, &lane->rings.requests, lane->session->id, 0,
                    memory_link.lossy);
        lane_wake(lane);
    }
    while (loaded < keys)
        loaded = feed(&feeders[0], true, false);

    uint64_t start_ns = clock_now_ns();
    uint64_t answered = loaded;
    double elapsed = 0;
    while (elapsed < seconds) {
        for (int round = 0; round < 100; round++) {
            answered = 0;
            for (size_t i = 0; i < count; i++)
                answered += feed(&feeders[i], false, count > 1);
        }
        elapsed = (double)(clock_now_ns() - start_ns) / NS_PER_S;
    }
    return (double)(answered - loaded) / elapsed;
}

static enum status start(struct server_config *config, struct server **server,
                         struct feeder *feeders, size_t count, struct error *err)
{
    enum status status = members_add(&config->members, "node", err);
    if (status == STATUS_OK)
        status = server_open(config, server, err);
    if (status != STATUS_OK)
        return status;

    struct session_config link = {.link = &memory_link,
                                  .owner = &(*server)->control,
                                  .frame_size = MTU,
                                  .peer = "the feeder"};
    for (size_t i = 0; i < count; i++) {
        if (session_start(&feeders[i].session, *server, &link, err) != STATUS_OK ||
            session_open_internal(&feeders[i].session, WIRE_MAX_REPLY_RING, err) != STATUS_OK)
            return err->status;
    }
    return server_start(*server, err);
}

int main(int argc, char **argv)
{
    static struct feeder feeders[LONE_SESSIONS];
    uint64_t keys = argc == 6 ? strtoull(argv[1], NULL, 10) : 0;
    struct server_config config = {.memory = MAX(keys * 128, (uint64_t)64 << 20),
                                   .workers = 1,
                                   .max_sessions = LONE_SESSIONS,
                                   .sessions_memory = 1 << 30};
    struct server *server = NULL;
    struct counters counters;
    struct error err;

    if (keys == 0 || keys > UINT32_MAX) {
        fputs("usage: rdma_path KEYS SECONDS WORKER_CPU OTHER_CPU full|lone|lone-unchecked\n",
              stderr);
        return 2;
    }
    log_set_level(LOG_LEVEL_ERROR);
    CPU_SET(strtoul(argv[3], NULL, 10), &config.cpus);
    size_t count = strcmp(argv[5], "full") == 0 ? 1 : LONE_SESSIONS;
    if (strcmp(argv[5], "lone-unchecked") == 0) {
        memory_link.lossy = false;
        memory_link.send_reply = show_reply;
    }
    if (start(&config, &server, feeders, count, &err) != STATUS_OK) {
        fprintf(stderr, "rdma_path: %s\n", err.text);
        return 1;
    }
    topology_enter((int)strtol(argv[4], NULL, 10), server->workers[0]->numa_node);
    double rate = measure(feeders, count, keys, strtod(argv[2], NULL));

    server_read_counters(server, &counters);
    server_end_sessions(server);
    server_stop(server);
    server_close(server);
    if (counters.keys != keys || counters.misses > 0) {
        fputs("rdma_path: some keys were not stored or not found\n", stderr);
        return 1;
    }
    printf("{\"ops_per_s\": %.0f}\n", rate);
    return 0;
}

/* A kvd_client, as the parts of the library see it. */
#pragma once

#include "client/lib/buffers.h"
#include "client/lib/dial.h"
#include "client/lib/queue.h"
#include "proto/base/spin.h"

struct route;
struct node;

struct kvd_client {
    struct route *only_route; /* where there is one worker in all, no key needs hashing */
    size_t pending;           /* submitted, and not handed back */
    struct op_queue done;
    size_t wanted; /* how many more kvd_poll() has room for; else beyond counting */
    /* The operations of the blocking call under way, which never go to `done`. */
    uintptr_t batch_start;
    size_t batch_bytes;
    size_t batch_left;
    uint64_t tick; /* when links and timers were last looked after */
    unsigned generation;
    bool armed;
    bool unflushed; /* some link has frames queued */
    uint32_t sleeps;
    struct spin spin;

    struct environment *environment;
    uint64_t timeout_ns;
    int epoll_fd;
    int timer_fd;
    bool timer_set;
    enum transport transport;
    struct link_counters counters;
    struct buffers buffers;

    uint32_t node_count;
    struct node *nodes;
    struct members members;
    char cluster[WIRE_NAME_SIZE];
    struct credentials credentials;
    struct error explanation;        /* kvd_op_error()'s */
    uint8_t copy[RING_COLLECT_SIZE]; /* of a reply that spans frames */
};

/* Grows in the child of each fork. A handle made in an earlier generation is the parent's. */
extern unsigned handle_generation;

#define HANDLE_INHERITED "this handle is the parent's; connect again after fork()"

static inline bool handle_is_inherited(const kvd_client *client)
{
    return client->generation != handle_generation;
}

static inline void handle_complete(kvd_client *client, kvd_op *op, enum status status)
{
    op->status = (int32_t)status;
    if ((uintptr_t)op - client->batch_start < client->batch_bytes)
        client->batch_left--;
    else
        op_queue_push(&client->done, op);
}

/* Where the calling thread's kvd_last_error() comes from. */
struct error *handle_last_error(void);

/* Records a failure of a public call, and yields its kvd_status. */
#define REFUSE(code, ...) ((kvd_status)FAIL(handle_last_error(), code, __VA_ARGS__))

/* Copies as much of a structure that starts with its size as both sides know. */
void handle_copy_sized(void *to, size_t to_size, const void *from, size_t from_size);

/* The same for a caller's options, which may be NULL. Refuses those that it would have to drop. */
enum status handle_take_options(void *to, size_t to_size, const void *given, struct error *err);

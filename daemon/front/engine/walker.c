#include <stdlib.h>

#include "client/lib/api/connect.h"
#include "daemon/front/engine/walker_private.h"

enum { PAGE_BYTES = 4096 }; /* for the keys of one step */

struct front_walker {
    struct loop loop;
    kvd_client *client;
    /* The thread may outlive the server's keyring, so each new walk copies that to here. */
    struct keyring keyring;
    struct list walks; /* only its own thread uses this */

    pthread_mutex_t lock; /* between its thread and the main thread, for these two */
    bool stopped;
    bool busy; /* in a call that may block */
};

struct walk_private {
    struct front_walk base;
    enum front_walk_kind kind;
    struct front_walker *walker;
    struct front_worker *worker;
    struct front_sender *sender;
    struct job enlist;
    struct job step;
    struct job stepped;
    struct job discard;
    struct list listed;
    kvd_scan *scan;
    uint8_t page[PAGE_BYTES];
};

static struct walk_private *private_of(struct front_walk *walk)
{
    return CONTAINER_OF(walk, struct walk_private, base);
}

static void end_with(struct front_walk *walk, kvd_status status, const char *cause)
{
    walk->ended = true;
    if (status != KVD_OK)
        error_set(&walk->error, (enum status)status, "%s", cause);
}

static void scan_page(struct walk_private *own)
{
    struct front_walk *walk = &own->base;
    kvd_status status =
        own->scan ? KVD_OK : kvd_scan_open(own->walker->client, NULL, 0, &own->scan);
    size_t used = 0;
    kvd_key key;

    walk->count = 0;
    while (status == KVD_OK && walk->count < FRONT_BATCH && used + WIRE_MAX_KEY <= PAGE_BYTES &&
           (status = kvd_scan_next(own->scan, &key)) == KVD_OK) {
        if (key.size == 0 || key.size > WIRE_MAX_KEY)
            continue;
        walk->stats[walk->count++] = (kvd_op){.type = KVD_STAT,
                                              .flags = CALL_WITH_MARKS,
                                              .key = memcpy(own->page + used, key.data, key.size),
                                              .key_size = key.size};
        used += key.size;
    }
    if (status != KVD_OK)
        end_with(walk, status == KVD_NOT_FOUND ? KVD_OK : status, kvd_last_error());
}

static void list_page(struct walk_private *own)
{
    struct front_walk *walk = &own->base;

    scan_page(own);

    kvd_status status = kvd_batch(own->walker->client, walk->stats, walk->count);
    if (status != KVD_OK) {
        walk->count = 0;
        end_with(walk, status, kvd_last_error());
    }
}

static void clear_all(struct walk_private *own)
{
    kvd_status status = kvd_clear(own->walker->client, NULL, 0, NULL);

    end_with(&own->base, status, kvd_last_error());
}

static void take_step(struct job *job)
{
    struct walk_private *own = CONTAINER_OF(job, struct walk_private, step);
    struct front_walker *walker = own->walker;

    pthread_mutex_lock(&walker->lock);
    bool runs = walker->busy = !walker->stopped;
    pthread_mutex_unlock(&walker->lock);
    if (!runs)
        return;

    if (own->kind == FRONT_WALK_CLEARS)
        clear_all(own);
    else
        list_page(own);

    pthread_mutex_lock(&walker->lock);
    walker->busy = false;
    if (!walker->stopped)
        loop_post(&own->worker->host->loop, &own->stepped);
    pthread_mutex_unlock(&walker->lock);
}

static void wake_sender(struct job *job)
{
    struct walk_private *own = CONTAINER_OF(job, struct walk_private, stepped);

    if (!own->worker->context.front->closing)
        front_wake(own->worker, own->sender);
}

static void enlist(struct job *job)
{
    struct walk_private *own = CONTAINER_OF(job, struct walk_private, enlist);

    list_append(&own->walker->walks, &own->listed);
}

static void discard(struct job *job)
{
    struct walk_private *own = CONTAINER_OF(job, struct walk_private, discard);

    list_remove(&own->listed);
    kvd_scan_close(own->scan);
    free(own);
}

struct front_walk *front_walk_open(struct front_worker *worker, struct front_sender *sender,
                                   enum front_walk_kind kind)
{
    struct walk_private *own = malloc(sizeof *own);

    if (!own)
        return NULL;
    *own = (struct walk_private){.kind = kind,
                                 .walker = worker->context.front->walker,
                                 .worker = worker,
                                 .sender = sender,
                                 .enlist.run = enlist,
                                 .step.run = take_step,
                                 .stepped.run = wake_sender,
                                 .discard.run = discard};
    keyring_replace(&own->walker->keyring, keyring_read(&worker->host->server->keyring));
    loop_post(&own->walker->loop, &own->enlist);
    return &own->base;
}

void front_walk_step(struct front_walk *walk)
{
    ASSERT(!walk->ended);
    loop_post(&private_of(walk)->walker->loop, &private_of(walk)->step);
}

void front_walk_close(struct front_walk *walk)
{
    if (walk)
        loop_post(&private_of(walk)->walker->loop, &private_of(walk)->discard);
}

static enum status open_client(const struct front *front, struct front_walker *walker,
                               struct error *err)
{
    struct router *router;
    enum status status = front_open_router(front, &walker->keyring, &router, err);

    if (status == STATUS_OK && !(walker->client = handle_of_router(router)))
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a front's router");
    return status;
}

enum status front_walker_open(const struct front *front, struct front_walker **result,
                              struct error *err)
{
    struct front_walker *walker = aligned_alloc(CACHE_LINE, sizeof *walker);

    if (!walker)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a front's router");
    *walker = (struct front_walker){.keyring = keyring_of(front->server->config.secrets),
                                    .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&walker->walks);

    enum status status = loop_open(&walker->loop, err);
    if (status == STATUS_OK)
        status = open_client(front, walker, err);
    if (status == STATUS_OK)
        status = loop_start(&walker->loop, "kvd-walker", err);
    if (status == STATUS_OK)
        *result = walker;
    else
        front_walker_close(walker);
    return status;
}

void front_walker_stop(struct front_walker *walker)
{
    if (!walker)
        return;
    pthread_mutex_lock(&walker->lock);
    walker->stopped = true;
    pthread_mutex_unlock(&walker->lock);
}

void front_walker_close(struct front_walker *walker)
{
    if (!walker)
        return;
    pthread_mutex_lock(&walker->lock);
    bool busy = walker->busy;
    pthread_mutex_unlock(&walker->lock);

    /*
     * A call that waits for a dead member would hold up kvd's exit for its whole timeout. The
     * thread touches only the walker's memory from now on, so both are left to end with the
     * process.
     */
    if (busy) {
        pthread_detach(walker->loop.thread);
        return;
    }
    loop_close(&walker->loop);
    LIST_EACH (node, &walker->walks)
        discard(&CONTAINER_OF(node, struct walk_private, listed)->discard);
    kvd_close(walker->client);
    free(walker);
}

/*
 * Lists one share of the keys for a slow request. A scan gives a page of keys, and a stat of each
 * key gives its details. In a routed front, a walk does both. The output never grows for a listing:
 * when it is full, the request pauses.
 */
#include "daemon/front/engine/slow_private.h"
#include "daemon/front/engine/walker_private.h"

static struct front_slow_run *run_of(struct front_listing *listing)
{
    return CONTAINER_OF(listing, struct front_slow_run, listing);
}

/* Returns the key that lies at *at in the page, and moves *at past it. */
static struct bytes take_key(const struct front_listing *listing, size_t *at)
{
    struct bytes key =
        bytes_of(listing->page + *at + sizeof(uint16_t), load_u16(listing->page + *at));

    *at += sizeof(uint16_t) + key.size;
    ASSERT(*at <= listing->page_size);
    return key;
}

static void take_page(struct front_listing *listing, const struct wire_reply *reply)
{
    listing->scans = false;
    listing->deferred = reply->status == STATUS_AGAIN;
    if (listing->deferred)
        return;
    if (reply->status != STATUS_OK) {
        run_of(listing)->slow.status = reply->status;
        listing->stopped = true;
        return;
    }
    ASSERT(reply->payload.size <= sizeof listing->page);
    copy_small(listing->page, reply->payload.data, reply->payload.size);
    listing->page_size = reply->payload.size;
    listing->asked = listing->written = 0;
    listing->cursor = reply->number;
    listing->is_last_page = reply->number == 0;
}

static void take_details(struct front_listing *listing, struct bytes key,
                         const struct wire_reply *reply)
{
    struct front_slow *slow = &run_of(listing)->slow;

    /* A key that has gone since the scan is left out. */
    if (listing->stopped || reply->status == STATUS_NOT_FOUND)
        return;
    if (reply->status != STATUS_OK) {
        slow->status = reply->status;
        listing->stopped = true;
        return;
    }

    struct front_outcome found = front_outcome_of(reply);
    uint8_t *end = listing->write(slow, front_buffer_room(run_of(listing)->out), key, &found);
    if (end)
        front_slow_commit(slow, end);
    else
        listing->stopped = true;
}

static bool collect(struct front_sender *sender)
{
    struct front_listing *listing = CONTAINER_OF(sender, struct front_listing, sender);
    struct front_context *context = run_of(listing)->slow.context;
    struct local_reply reply;

    while (listing->scans || listing->written < listing->asked) {
        if (!front_receive(front_worker_of(context), context->worker, &reply))
            return false;
        front_slow_saw(run_of(listing), reply.mark);
        if (listing->scans)
            take_page(listing, &reply.wire);
        else
            take_details(listing, take_key(listing, &listing->written), &reply.wire);
    }
    return true;
}

/* How many lines the output can take, while it keeps room for the answer that ends the request. */
static size_t lines_that_fit(const struct front_buffer *out)
{
    size_t room = out->capacity - out->end;

    return (room - MIN(room, FRONT_MAX_ANSWER)) / FRONT_MAX_KEY_LINE;
}

/* Returns whether it has sent any. */
static bool ask_for_details(struct front_listing *listing, struct front_worker *worker)
{
    for (size_t room = lines_that_fit(run_of(listing)->out);
         room > 0 && listing->asked < listing->page_size; room--) {
        size_t next = listing->asked;
        struct wire_op op = {
            .code = OP_STAT, .options = OP_DETAILS, .key = take_key(listing, &next)};

        if (!front_send(worker, worker->context.worker, &op))
            break;
        listing->asked = next;
    }
    return listing->written < listing->asked;
}

static bool ask_for_page(struct front_listing *listing, struct front_worker *worker)
{
    struct wire_op op = {.code = OP_SCAN, .options = OP_NUMBER, .number = listing->cursor};

    listing->scans = front_send(worker, worker->context.worker, &op);
    return listing->scans;
}

static void go_on(struct front_slow *slow)
{
    front_wake(front_worker_of(slow->context), &front_run_of(slow)->listing.sender);
}

static bool resume(struct front_sender *sender)
{
    struct front_listing *listing = CONTAINER_OF(sender, struct front_listing, sender);
    struct front_slow_run *run = run_of(listing);
    struct front_worker *worker = front_worker_of(run->slow.context);
    bool page_is_done = listing->written == listing->page_size;

    if (listing->deferred) {
        listing->deferred = false;
        front_await_retry(worker, sender);
        return true;
    }
    if (listing->stopped || (page_is_done && listing->is_last_page))
        listing->done(&run->slow);
    else if (lines_that_fit(run->out) == 0)
        front_slow_pause(&run->slow, go_on);
    else if (page_is_done ? ask_for_page(listing, worker) : ask_for_details(listing, worker))
        front_await_replies(worker, sender);
    else
        return false;
    return true;
}

static void end_walk(struct front_listing *listing)
{
    struct front_slow_run *run = run_of(listing);

    if (!listing->stopped) {
        run->slow.status = run->walk->error.status;
        run->slow.cause =
            front_routing_cause(front_worker_of(run->slow.context), &run->walk->error);
    }
    front_walk_close(run->walk);
    run->walk = NULL;
    listing->done(&run->slow);
}

static bool resume_routed(struct front_sender *sender)
{
    struct front_listing *listing = CONTAINER_OF(sender, struct front_listing, sender);
    struct front_slow_run *run = run_of(listing);
    struct front_walk *walk = run->walk;

    for (; listing->walked < walk->count && !listing->stopped; listing->walked++) {
        const kvd_op *stat = &walk->stats[listing->walked];
        struct wire_reply reply = front_reply_of(stat);

        if (lines_that_fit(run->out) == 0) {
            front_slow_pause(&run->slow, go_on);
            return true;
        }
        take_details(listing, bytes_of(stat->key, stat->key_size), &reply);
    }
    if (listing->stopped || walk->ended) {
        end_walk(listing);
    } else {
        listing->walked = 0;
        front_walk_step(walk);
    }
    return true;
}

void front_slow_list(struct front_slow *slow, front_key_writer *write, front_step *step)
{
    struct front_slow_run *run = front_run_of(slow);
    struct front_listing *listing = &run->listing;
    struct front_worker *worker = front_worker_of(slow->context);

    if (worker->routing &&
        !(run->walk = front_walk_open(worker, &listing->sender, FRONT_WALK_LISTS))) {
        slow->status = STATUS_NO_MEMORY;
        step(slow);
        return;
    }
    memset(listing, 0, offsetof(struct front_listing, page));
    front_sender_init(&listing->sender, worker->routing ? resume_routed : resume, collect);
    listing->write = write;
    listing->done = step;
    go_on(slow);
}

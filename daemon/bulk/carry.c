#include "daemon/bulk/carry.h"

#include <stdlib.h>

#include "daemon/bulk/private.h"
#include "proto/base/clock.h"

_Static_assert((int)WIRE_MAX_ATTACHED <= (int)STORE_MAX_BRIEF, "a cache keeps room for one");

struct attachment {
    struct extent *extent; /* pinned */
    uint32_t size;
    uint32_t seq; /* of the frame that it follows */
};

/* A ring that the worker fills and the link empties. The counts wrap. */
struct attachments {
    _Atomic uint32_t added;
    uint32_t reaped;
    uint32_t bytes;       /* of those between the two */
    uint32_t frame_bytes; /* of those that follow the same frame as the last one */

    _Alignas(CACHE_LINE) uint32_t taken; /* the link writes these two */
    _Atomic uint32_t given_back;

    _Alignas(CACHE_LINE) struct attachment ring[CARRY_MOST_ATTACHMENTS];
};

/*
 * Whether a put that found a cache full should try again. The transfers that pin a cache's spare
 * memory mostly end in a moment. The wait must be short, since the put stalls its lane, and those
 * transfers may be behind it in that very lane.
 */
static bool may_wait(struct holder *holder, uint32_t size)
{
    uint64_t now_ns = *holder->bulk->config.now_ns;

    if (holder->patient_until_ns == 0)
        holder->patient_until_ns = now_ns + CARRY_PATIENCE_MS * NS_PER_MS;
    return now_ns < holder->patient_until_ns &&
           partition_may_wait_for(holder->bulk->config.partition, size);
}

static enum status fill(struct holder *holder, struct bytes value)
{
    const struct bulk_config *config = &holder->bulk->config;
    uint32_t size = (uint32_t)value.size;
    struct extent *extent;

    if (holder->copied >= CARRY_COPIED_A_TURN)
        return STATUS_AGAIN;
    enum status status = partition_reserve_briefly(config->partition, size, &extent);
    if (status == STATUS_FULL && may_wait(holder, size))
        return STATUS_AGAIN;
    if (status != STATUS_OK)
        return partition_refused(config->partition, status);
    for (uint32_t at = 0; at < size;) {
        struct run run = extent_run(extent, at);

        copy_to_store(pointer_to(run.address), bytes_of(value.data + at, run.size), size);
        at += run.size;
    }
    counter_add(&config->counters->bulk_bytes_in, size);
    holder->copied += size;
    holder->patient_until_ns = 0;
    holder->filled = extent;
    holder->filled_size = size;
    return STATUS_OK;
}

enum status carry_fill(struct holder *holder, struct bytes value, struct item *item)
{
    /* A client on shared memory can change an operation that waits. */
    if (holder->filled_size != value.size)
        carry_drop(holder);

    enum status status = holder->filled ? STATUS_OK : fill(holder, value);
    item->extent = holder->filled;
    item->size = (uint32_t)value.size;
    return status;
}

void carry_drop(struct holder *holder)
{
    if (holder->filled)
        partition_unpin(holder->bulk->config.partition, holder->filled);
    holder->filled = NULL;
}

static struct bytes bytes_at(const struct extent *extent, uint32_t offset)
{
    struct run run = extent_run(extent, offset);

    ASSERT(!run.on_device);
    return bytes_of(pointer_to(run.address), run.size);
}

struct bytes carry_gather(const struct item *item, uint8_t *spare)
{
    for (uint32_t at = 0; at < item->size;) {
        struct bytes run = bytes_at(item->extent, at);

        if (run.size == item->size)
            return run;
        memcpy(spare + at, run.data, run.size);
        at += (uint32_t)run.size;
    }
    return bytes_of(spare, item->size);
}

/* Pairs with the release in carry_open(). */
static struct attachments *attachments_of(const struct holder *holder)
{
    return atomic_load_explicit(&holder->attachments, memory_order_acquire);
}

enum status carry_open(struct holder *holder)
{
    struct attachments *attachments = attachments_of(holder);

    if (attachments)
        return STATUS_OK;
    if (!budget_take(holder->bulk->config.memory, sizeof *attachments))
        return STATUS_LIMIT;
    attachments = aligned_alloc(CACHE_LINE, sizeof *attachments);
    if (!attachments) {
        budget_return(holder->bulk->config.memory, sizeof *attachments);
        return STATUS_NO_MEMORY;
    }
    memset(attachments, 0, sizeof *attachments);
    atomic_store_explicit(&holder->attachments, attachments, memory_order_release);
    return STATUS_OK;
}

static void unpin_until(struct holder *holder, struct attachments *attachments, uint32_t count)
{
    while (attachments->reaped != count) {
        struct attachment *oldest =
            &attachments->ring[attachments->reaped++ % CARRY_MOST_ATTACHMENTS];

        attachments->bytes -= oldest->size;
        partition_unpin(holder->bulk->config.partition, oldest->extent);
    }
}

void carry_end_turn(struct holder *holder)
{
    struct attachments *attachments = attachments_of(holder);

    holder->copied = 0;
    /* Pairs with the release in carry_give_back(). */
    if (attachments)
        unpin_until(holder, attachments,
                    atomic_load_explicit(&attachments->given_back, memory_order_acquire));
}

bool carry_has_room(struct holder *holder)
{
    const struct attachments *attachments = attachments_of(holder);
    uint32_t added = atomic_load_explicit(&attachments->added, memory_order_relaxed);

    return added - attachments->reaped < CARRY_MOST_ATTACHMENTS &&
           attachments->bytes <= CARRY_MOST_ATTACHED - WIRE_MAX_ATTACHED;
}

bool carry_attach(struct holder *holder, const struct item *item, uint32_t seq)
{
    struct attachments *attachments = attachments_of(holder);
    uint32_t added = atomic_load_explicit(&attachments->added, memory_order_relaxed);

    ASSERT(carry_has_room(holder));
    if (attachments->ring[(added - 1) % CARRY_MOST_ATTACHMENTS].seq != seq)
        attachments->frame_bytes = 0;
    partition_pin(holder->bulk->config.partition, item->extent);
    attachments->ring[added % CARRY_MOST_ATTACHMENTS] =
        (struct attachment){item->extent, item->size, seq};
    atomic_store_explicit(&attachments->added, added + 1, memory_order_release);
    attachments->bytes += item->size;
    attachments->frame_bytes += item->size;
    return attachments->frame_bytes >= CARRY_FRAME_ATTACHED;
}

void carry_close(struct holder *holder)
{
    struct attachments *attachments = attachments_of(holder);

    carry_drop(holder);
    if (!attachments)
        return;
    unpin_until(holder, attachments, atomic_load(&attachments->added));
    budget_return(holder->bulk->config.memory, sizeof *attachments);
    atomic_store(&holder->attachments, NULL);
    free(attachments);
}

/* The attachment with this count, if there is one and it follows that frame. */
static const struct attachment *find(const struct attachments *attachments, uint32_t count,
                                     uint32_t seq)
{
    const struct attachment *attachment = &attachments->ring[count % CARRY_MOST_ATTACHMENTS];

    /* Pairs with the release in carry_attach(). */
    return count != atomic_load_explicit(&attachments->added, memory_order_acquire) &&
                   attachment->seq == seq
               ? attachment
               : NULL;
}

uint32_t carry_size_of(const struct holder *holder, uint32_t seq)
{
    const struct attachments *attachments = attachments_of(holder);
    const struct attachment *next;
    uint32_t size = 0;

    if (!attachments)
        return 0;
    for (uint32_t count = attachments->taken; (next = find(attachments, count, seq)); count++)
        size += next->size;
    return size;
}

void carry_take(const struct holder *holder, uint32_t seq,
                void (*send)(void *context, struct bytes bytes), void *context)
{
    struct attachments *attachments = attachments_of(holder);
    const struct attachment *next;

    for (; attachments && (next = find(attachments, attachments->taken, seq));
         attachments->taken++) {
        for (uint32_t at = 0; at < next->size;) {
            struct bytes run = bytes_at(next->extent, at);

            send(context, run);
            at += (uint32_t)run.size;
        }
    }
}

bool carry_give_back(const struct holder *holder)
{
    struct attachments *attachments = attachments_of(holder);

    if (!attachments ||
        atomic_load_explicit(&attachments->given_back, memory_order_relaxed) == attachments->taken)
        return false;
    atomic_store_explicit(&attachments->given_back, attachments->taken, memory_order_release);
    return true;
}

#include "daemon/serve/lane_private.h"

#include "daemon/base/log.h"
#include "daemon/bulk/carry.h"
#include "daemon/bulk/holds.h"
#include "daemon/serve/sampling.h"
#include "daemon/serve/session_private.h"
#include "daemon/serve/worker_private.h"

#define LONGEST_WAKE_NS (8 * NS_PER_MS)

static struct lane_private **bucket_of(struct worker_private *worker, uint64_t session_id)
{
    return &worker->lanes[session_id % WORKER_LANE_BUCKETS];
}

static void set_parked(struct lane_private *lane, bool parked)
{
    lane->parked = parked;
    lane->parks += 2;
    if (lane->link->wake_client)
        atomic_store_explicit(&lane->base.rings.signals->parked, parked ? lane->parks | 1 : 0,
                              memory_order_relaxed);
}

void lane_activate(struct lane_private *lane)
{
    lane->active_ns = lane->worker->active_ns = lane->worker->base.now_ns;
    if (LIKELY(!lane->parked) || lane->broken)
        return;
    set_parked(lane, false);
    if (list_is_empty(&lane->polled))
        list_append(&lane->worker->polled, &lane->polled);
}

static void attach_now(struct job *job)
{
    struct lane_private *lane = CONTAINER_OF(job, struct lane_private, attach_job);
    struct lane_private **bucket = bucket_of(lane->worker, lane->session_id);

    lane->same_bucket = *bucket;
    *bucket = lane;
    lane->halted = lane->worker->halted;
    lane_activate(lane);
}

static void wake_now(struct job *job)
{
    lane_activate(CONTAINER_OF(job, struct lane_private, wake_job));
}

/* A closing lane goes once its last move has returned. */
static void move_returned(struct holder *holder)
{
    struct lane_private *lane = lane_private(lane_of(holder));

    if (UNLIKELY(holder->saw_loss) && !lane_never_waits(lane) && !lane->from_member)
        lane->mark = MAX(lane->mark, partition_mark(lane->worker->base.partition));
    holder->saw_loss = false;
    if (!lane->closing)
        lane_activate(lane);
    else if (holds_close(holder))
        session_release(lane->base.session);
}

static void close_now(struct job *job)
{
    struct lane_private *lane = CONTAINER_OF(job, struct lane_private, close_job);
    struct lane_private **at = bucket_of(lane->worker, lane->session_id);

    while (*at != lane)
        at = &(*at)->same_bucket;
    *at = lane->same_bucket;
    list_remove(&lane->polled);
    lane->halted = lane->broken = lane->closing = lane->base.holder.ended = true;
    sampling_end(lane);
    carry_close(&lane->base.holder);
    move_returned(&lane->base.holder);
}

void lane_attach(struct lane_private *lane)
{
    struct session_private *session = lane->base.session->own;
    enum transport transport = lane->base.session->link->transport;

    lane->ready = true;
    lane->worker = worker_private(lane->base.worker);
    lane->link = lane->base.session->link;
    lane->session_id = lane->base.session->id;
    lane->base.holder = (struct holder){
        .bulk = lane->worker->bulk, .link = &lane->link->bulk, .move_returned = move_returned};
    if (!lane_never_waits(lane))
        lane->base.holder.moved_ns = &lane->base.session->moved_ns;
    if (transport == TRANSPORT_TCP || transport == TRANSPORT_RDMA)
        lane->base.holder.meter.network = &lane->worker->base.counters;
    lane->user = session->user;
    lane->tally = &session->user->tallies[lane->base.index];
    lane->ready_before = session->last_ready;
    session->last_ready = lane;
    lane->parked = true;
    list_init(&lane->polled);
    packer_init(&lane->replies, &lane->base.rings.replies, lane->session_id, lane->base.index,
                false);
    lane->attach_job.run = attach_now;
    lane->wake_job.run = wake_now;
    lane->close_job.run = close_now;
    loop_post(&lane->worker->base.loop, &lane->attach_job);
}

void lane_wake(struct lane *lane)
{
    loop_post(&lane->worker->loop, &lane_private(lane)->wake_job);
}

void lane_close(struct lane_private *lane)
{
    loop_post(&lane->worker->base.loop, &lane->close_job);
}

void lane_end_session(struct lane_private *lane)
{
    if (lane->broken)
        return;
    lane->halted = lane->broken = lane->base.holder.ended = true;
    session_end_soon(lane->base.session);
}

void lane_break(struct lane_private *lane, const char *reason)
{
    if (lane->broken)
        return;
    log_warning("ended the session of %s: %s", lane->base.session->peer, reason);
    counter_add(&lane->worker->base.counters.bad_frames, 1);
    lane_end_session(lane);
}

void lane_take_ack(struct lane_private *lane, uint32_t ack)
{
    if (!packer_take_ack(&lane->replies, ack, lane->published))
        lane_break(lane, "it acknowledged a reply that was never sent");
}

static void resend(struct lane_private *lane)
{
    const struct packer *replies = &lane->replies;
    uint32_t count =
        MIN(lane->published - replies->acked, WIRE_MIN_REQUEST_RING / replies->ring.frame_size);

    for (uint32_t i = 1; i <= count; i++)
        lane->link->send_reply(&lane->base, packer_frame(replies, replies->acked + i));
    counter_add(&lane->worker->base.counters.resends, count);
}

void lane_take_nudge(struct worker *worker, const struct frame_header *nudge)
{
    struct lane_private *lane = *bucket_of(worker_private(worker), nudge->session);

    while (lane && lane->session_id != nudge->session)
        lane = lane->same_bucket;
    if (!lane || !lane->link->lossy || lane->broken)
        return;
    lane_take_ack(lane, nudge->ack);
    lane_activate(lane);
    if (nudge->kind == FRAME_RESEND)
        resend(lane);
}

void lane_show_progress(struct lane *base)
{
    struct lane_private *lane = lane_private(base);

    /* The lane's next turn sends the frame. A full ring has frames that show as much. */
    if (!lane->broken && packer_reserve(&lane->replies, 0, lane->executed))
        lane_activate(lane);
}

static void publish_through(struct lane_private *lane, uint32_t seq)
{
    counter_add(&lane->worker->base.counters.frames_out, seq - lane->published);
    meter_out(&lane->base.holder.meter, lane->replies.sealed_bytes - lane->metered_bytes);
    lane->metered_bytes = lane->replies.sealed_bytes;
    while (lane->published != seq) {
        if (lane->link->send_reply)
            lane->link->send_reply(&lane->base, packer_publish(&lane->replies, ++lane->published));
        else
            ring_publish(&lane->replies.ring, ++lane->published);
    }
}

/* Frames wait for one mark at a time, so that a stream of later writes cannot hold them back. */
static void publish_settled(struct lane_private *lane)
{
    const struct partition *partition = lane->worker->base.partition;
    uint64_t settled =
        lane->from_member ? partition_disk_settled(partition) : partition_settled(partition);

    if (lane->waiting_mark > settled || lane->broken)
        return;
    if (lane->waiting_mark > 0)
        publish_through(lane, lane->waiting_seq);
    lane->waiting_seq = lane->replies.sealed;
    lane->waiting_mark = lane->mark;
    if (lane->waiting_mark <= settled || lane->published == lane->waiting_seq) {
        publish_through(lane, lane->waiting_seq);
        lane->waiting_mark = 0;
    }
}

bool lane_open_frame(struct lane_private *lane, size_t size)
{
    struct packer *replies = &lane->replies;

    if (size > packer_frame_payload(replies) || !packer_reserve(replies, size, lane->executed))
        return false;
    /* A client that reads the ring itself can start on the full frame, and so free it sooner. */
    if (!lane->link->send_reply && lane->mark == 0 &&
        !partition_replies_wait(lane->worker->base.partition))
        publish_through(lane, replies->sealed);
    return true;
}

void lane_flush(struct lane_private *lane)
{
    struct packer *replies = &lane->replies;

    /* Frames that made no reply are acknowledged by an empty one. */
    if (UNLIKELY(!packer_is_open(replies) && replies->told != lane->executed) &&
        !packer_reserve(replies, 0, lane->executed) && lane->stall == STALL_NONE)
        lane->stall = STALL_CLIENT;
    packer_seal(replies, lane->executed);

    if (lane->published == replies->sealed)
        return;
    if (LIKELY(lane->mark == 0) || lane_never_waits(lane))
        publish_through(lane, replies->sealed);
    else
        publish_settled(lane);
}

/* Returns whether the link still waits for a mark. */
static bool announce_settled(struct lane_private *lane)
{
    if (lane->announced >= lane->mark)
        return false;

    uint64_t settled = partition_settled(lane->worker->base.partition);
    if (settled > lane->announced) {
        lane->announced = settled;
        lane->link->announce_settled(&lane->base, settled);
    }
    return lane->announced < lane->mark;
}

/*
 * There is no fence between publishing and this look, so a sleep that begins just then may be
 * missed. It is seen on a later turn, at the latest on the one after the fence in try_to_park().
 */
static void wake_sleeping_client(struct lane_private *lane)
{
    struct lane_signals *signals = lane->base.rings.signals;
    uint32_t sleep = atomic_load_explicit(&signals->client_asleep, memory_order_acquire);

    if (LIKELY(sleep == 0) || sleep == lane->woken_sleep ||
        atomic_load_explicit(&signals->ack, memory_order_relaxed) == lane->published)
        return;
    lane->woken_sleep = sleep;
    lane->link->wake_client(&lane->base);
}

/*
 * On a busy hypervisor, waking takes longer than the park time. If the worker slept meanwhile, the
 * client would in turn fall asleep waiting for it, and the two would go on like that for good.
 */
static bool client_is_still_waking(const struct lane_private *lane)
{
    return lane->woken_sleep != 0 &&
           lane->worker->base.now_ns - lane->active_ns <= LONGEST_WAKE_NS &&
           atomic_load_explicit(&lane->base.rings.signals->client_asleep, memory_order_relaxed) ==
               lane->woken_sleep;
}

/*
 * Parking takes two turns. The first raises the flag, and the second looks at the ring once more,
 * because a client that wrote a frame before it could see the flag will not wake us.
 */
static void try_to_park(struct lane_private *lane)
{
    if (lane->parked) {
        list_remove(&lane->polled);
        return;
    }
    set_parked(lane, true);
    /* Pairs with the fence that the client makes before it sleeps. */
    atomic_thread_fence(memory_order_seq_cst);
}

bool lane_end_turn(struct lane_private *lane)
{
    if (UNLIKELY(lane->broken)) {
        list_remove(&lane->polled);
        return false;
    }
    uint32_t published = lane->published;
    if (UNLIKELY(lane->base.holder.holds != NULL) &&
        !holds_report_moves(&lane->base.holder, &lane->replies, lane->executed) &&
        lane->stall == STALL_NONE)
        lane->stall = STALL_CLIENT;
    if (lane->carries.attached > 0 || lane->base.holder.copied > 0)
        carry_end_turn(&lane->base.holder);
    lane_flush(lane);
    if (lane->published != published)
        lane_activate(lane);
    if (lane->link->wake_client)
        wake_sleeping_client(lane);
    bool owes_news = lane_never_waits(lane) && announce_settled(lane);

    /*
     * Only a lossy link's client counts on the park time. The others see the flag, so on a crowded
     * CPU they are parked early. Each will then cost a wake-up, which is worth a short wait.
     */
    const struct worker_private *worker = lane->worker;
    bool hurried = !lane->link->lossy && spin_is_crowded(&worker->spin, worker->base.now_ns) &&
                   worker->base.now_ns - worker->active_ns > SPIN_ALONE_NS * worker->lanes_polled;
    if (LIKELY(!hurried && worker->base.now_ns - lane->active_ns <= lane->link->park_ns))
        return true;
    if (!hurried && client_is_still_waking(lane))
        return true;
    if (lane->stall == STALL_STORE || lane->published != lane->replies.sealed || owes_news)
        return false;
    try_to_park(lane);
    return true;
}

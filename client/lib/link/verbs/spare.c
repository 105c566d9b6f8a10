/*
 * The spare way: a control channel between two other ports, on which the session goes on when its
 * own network fails. Frames that are lost in the change are sent again like any others.
 */
#include "client/lib/link/verbs/private.h"

/* The way counts as failed if its probe is unanswered for this long, and the spare's is not. */
#define SILENCE_NS (500 * NS_PER_MS)
#define KEEPALIVE_NS (5 * NS_PER_S)
#define SEARCH_EVERY_NS (250 * NS_PER_MS)

void spare_close(struct verbs_link *link, bool forked)
{
    way_close(link, &link->spare.way, forked);
    trial_end(&link->spare.trial, forked);
    link->spare.due_ns = 0;
}

static void give_up(struct verbs_link *link, struct pair_index index)
{
    pairs_note_failure(&link->pairs, index, clock_now_ns());
    spare_close(link, false);
    link->preferred_port = NO_PORT;
}

static void take_over(struct verbs_link *link)
{
    struct way old = link->way;
    struct error err = {.status = STATUS_OK};

    way_close_queues(link, false);
    link->way = link->spare.way;
    link->spare = (struct spare){0};
    link->preferred_port = NO_PORT;
    link->link.counters.reroutes++;
    link->rails.refused_ns = 0;
    channel_take_over(&link->way.channel, &old.channel);
    for (struct verbs_lane *lane = link->lanes; lane < link->lanes + link->workers; lane++) {
        if (lane->requests.mr)
            pinned_move(&lane->requests, link->way.pd, "pin a request ring", &err);
    }
    way_close(link, &old, false);
    if (err.status != STATUS_OK || way_open_queues(link, &err) != STATUS_OK)
        link->failure = err;
}

static void leave_failed_way(struct verbs_link *link)
{
    struct pair_index failed = link->way.ports.index;

    pairs_note_failure(&link->pairs, failed, clock_now_ns());
    client_rails_lose_pair(link, failed);
    take_over(link);
}

static bool is_silent(const struct channel *channel, uint64_t now_ns)
{
    return channel->probed_ns != 0 && now_ns > channel->probed_ns + SILENCE_NS;
}

bool spare_rescue(struct verbs_link *link)
{
    struct channel *channel = &link->spare.way.channel;
    struct bytes none;
    struct error ignored;

    if (link->spare.trial.state < TRIAL_PROVING || link->failure.status != STATUS_OK)
        return false;
    enum status status = channel_receive(channel, &none, &ignored);
    if (status != STATUS_PENDING && (status != STATUS_AGAIN || is_silent(channel, clock_now_ns())))
        return false;
    leave_failed_way(link);
    return true;
}

static void search(struct verbs_link *link, uint64_t now_ns)
{
    struct spare *spare = &link->spare;
    struct pair_cover cover = {0};
    struct pair_index index;
    struct error ignored;

    spare->due_ns = now_ns + SEARCH_EVERY_NS;
    pair_cover_add(&cover, link->way.ports.index);
    if (pairs_next(&link->pairs, cover, link->preferred_port, now_ns, &index) &&
        (trial_begin(link, &spare->trial, index, &ignored) != STATUS_OK ||
         spare->trial.ports.path.mtu < link->frame_size))
        give_up(link, index);
}

static void ask(struct verbs_link *link)
{
    struct spare *spare = &link->spare;
    enum status status = trial_scouted(&spare->trial);
    struct error ignored;

    if (status == STATUS_PENDING)
        return;
    if (status != STATUS_OK ||
        way_open(link, &spare->way, &spare->trial.ports, true, &ignored) != STATUS_OK) {
        give_up(link, spare->trial.ports.index);
        return;
    }
    spare->trial.state = TRIAL_ASKED;
    verbs_send_message(link, &(struct verbs_message){.type = VERBS_SPARE,
                                                     .end = spare->way.channel.queue.end,
                                                     .pair = port_pair_name(&spare->way.ports)});
}

void spare_take_answer(struct verbs_link *link, const struct verbs_message *message)
{
    struct spare *spare = &link->spare;
    struct error ignored;

    if (spare->trial.state != TRIAL_ASKED)
        return;
    if (message->refusal.status != STATUS_OK ||
        channel_connect(&spare->way.channel, &spare->way.ports.path, &message->end, &ignored)) {
        give_up(link, spare->trial.ports.index);
        return;
    }
    spare->trial.state = TRIAL_PROVING;
    spare->due_ns = 0;
}

static void watch_over(struct verbs_link *link, uint64_t now_ns)
{
    struct spare *spare = &link->spare;
    struct channel *channel = &spare->way.channel;
    struct pair_index index = spare->trial.ports.index;
    struct bytes none;
    struct error ignored;

    if (now_ns >= spare->due_ns) {
        spare->due_ns = now_ns + KEEPALIVE_NS;
        channel_probe(channel, now_ns);
    }
    enum status status = channel_receive(channel, &none, &ignored);
    if (status != STATUS_AGAIN && status != STATUS_PENDING) {
        give_up(link, index);
    } else if (status == STATUS_PENDING ||
               (channel->probed_ns == 0 && is_silent(&link->way.channel, now_ns))) {
        leave_failed_way(link);
    } else if (channel->proven && spare->trial.state == TRIAL_PROVING) {
        spare->trial.state = TRIAL_READY;
        pairs_note_success(&link->pairs, index);
        if (index.remote == link->preferred_port)
            take_over(link);
        link->preferred_port = NO_PORT;
    }
}

void spare_tend(struct verbs_link *link, uint64_t now_ns)
{
    struct spare *spare = &link->spare;

    if (spare->trial.state == TRIAL_IDLE && !link->awaits_start && now_ns >= spare->due_ns)
        search(link, now_ns);
    if (spare->trial.state == TRIAL_SCOUTING)
        ask(link);
    if (spare->trial.state >= TRIAL_PROVING)
        watch_over(link, now_ns);
}

/* A session's rails: making one for each port that can be reached, and making it again. */
#include "client/lib/link/verbs/private.h"

enum { MAX_READS = 16, PROBE_TIMEOUT = 16 };

#define ASK_AGAIN_NS NS_PER_S
#define PLAN_EVERY_NS (250 * NS_PER_MS)

static uint32_t number_of(const struct verbs_link *link, const struct client_rail *rail)
{
    return (uint32_t)(rail - link->rails.items);
}

static void set_ready(struct verbs_link *link, struct client_rail *rail, bool ready)
{
    uint32_t bit = 1U << number_of(link, rail);

    link->rails.ready = ready ? link->rails.ready | bit : link->rails.ready & ~bit;
    link->link.rails = (uint32_t)__builtin_popcount(link->rails.ready);
    if (ready)
        rail->trial.state = TRIAL_READY;
}

static void close_rail(struct verbs_link *link, struct client_rail *rail, bool forked)
{
    if (rail->trial.state >= TRIAL_ASKED)
        link->rails.closed |= 1U << number_of(link, rail);
    if (!forked)
        qp_close(&rail->queue);
    if (rail->cq && !forked)
        ibv_destroy_cq(rail->cq);
    rail->cq = NULL;
    trial_end(&rail->trial, forked);
    set_ready(link, rail, false);
}

void client_rails_lose(struct verbs_link *link, struct client_rail *rail)
{
    if (rail->trial.state == TRIAL_IDLE)
        return;
    pairs_note_failure(&link->pairs, rail->trial.ports.index, clock_now_ns());
    close_rail(link, rail, false);
    link->rails.plan_ns = 0;
}

void client_rails_lose_pair(struct verbs_link *link, struct pair_index index)
{
    EACH_BIT (i, link->rails.ready) {
        if (pair_is(link->rails.items[i].trial.ports.index, index))
            client_rails_lose(link, &link->rails.items[i]);
    }
}

void client_rails_tell_closed(struct verbs_link *link)
{
    EACH_BIT (i, link->rails.closed)
        verbs_send_message(link, &(struct verbs_message){.type = VERBS_BULK_GONE,
                                                         .is_extended = true,
                                                         .rail = (uint8_t)i});
    link->rails.closed = 0;
}

void client_rails_close(struct verbs_link *link, bool forked)
{
    for (uint32_t i = 0; i < VERBS_MOST_RAILS; i++)
        close_rail(link, &link->rails.items[i], forked);
    link->rails.revoked = true;
}

static uint8_t reads_allowed(const struct client_rail *rail)
{
    return MIN(rail->trial.ports.port.max_reads_in, (uint8_t)MAX_READS);
}

static enum status ask(struct verbs_link *link, struct client_rail *rail, struct error *err)
{
    const struct port_pair *ports = &rail->trial.ports;

    if (cq_open(ports->port.context, 2, NULL, NULL, &rail->cq, err) != STATUS_OK)
        return err->status;

    struct qp_shape shape = {.type = IBV_QPT_RC, .send_cq = rail->cq, .receive_cq = rail->cq};
    if (qp_open(&rail->queue, ports->device->buffers_pd, &shape, err) != STATUS_OK)
        return err->status;

    rail->probed = !pair_is(ports->index, link->way.ports.index);
    rail->dispensable = link->link.reroutes;
    link->rails.closed &= ~(1U << number_of(link, rail));
    struct verbs_message message = {
        .type = VERBS_BULK,
        .end = rail->queue.end,
        .max_reads = reads_allowed(rail),
        .max_message = ports->port.max_message,
        .is_extended = true,
        .rail = (uint8_t)number_of(link, rail),
        .rail_flags = (rail->dispensable ? RAIL_DISPENSABLE : 0) | (rail->probed ? RAIL_PROBED : 0),
        .pair = port_pair_name(ports),
    };

    rail->trial.state = TRIAL_ASKED;
    verbs_send_message(link, &message);
    return STATUS_OK;
}

static enum status connect_rail(struct client_rail *rail, const struct qp_end *end,
                                struct error *err)
{
    struct qp_terms terms = {.access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                             .timeout = PROBE_TIMEOUT,
                             .reads_in = reads_allowed(rail),
                             .must_give_up = true};
    struct ibv_send_wr probe = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    struct ibv_send_wr *bad;

    if (qp_connect(&rail->queue, &rail->trial.ports.path, end, &terms, err) != STATUS_OK)
        return err->status;
    if (rail->probed && ibv_post_send(rail->queue.qp, &probe, &bad) != 0)
        return qp_failure(IBV_WC_GENERAL_ERR, err);
    return STATUS_OK;
}

void client_rails_take_answer(struct verbs_link *link, const struct verbs_message *message)
{
    struct client_rail *rail = &link->rails.items[message->rail];
    struct error refusal = message->refusal;

    if (rail->trial.state != TRIAL_ASKED)
        return;
    if (refusal.status == STATUS_OK && connect_rail(rail, &message->end, &refusal) == STATUS_OK) {
        rail->trial.state = TRIAL_PROVING;
        set_ready(link, rail, !rail->probed);
        return;
    }
    /* The session may have left this pair's network since it asked. */
    if (!rail->probed && pair_is(rail->trial.ports.index, link->way.ports.index)) {
        link->rails.refusal = refusal;
        link->rails.refused_ns = clock_now_ns();
    }
    client_rails_lose(link, rail);
}

/* Takes the steps that wait for no message. After a failure the rail is lost. */
static enum status advance(struct verbs_link *link, struct client_rail *rail, struct error *err)
{
    enum status status = STATUS_OK;
    struct ibv_wc completion;

    if (rail->trial.state == TRIAL_SCOUTING && (status = trial_scouted(&rail->trial)) == STATUS_OK)
        status = ask(link, rail, err);
    if (rail->trial.state == TRIAL_PROVING && ibv_poll_cq(rail->cq, 1, &completion) > 0) {
        status = completion.status == IBV_WC_SUCCESS ? STATUS_OK : STATUS_UNAVAILABLE;
        set_ready(link, rail, status == STATUS_OK);
        if (status == STATUS_OK)
            pairs_note_success(&link->pairs, rail->trial.ports.index);
    }
    if (status != STATUS_OK && status != STATUS_PENDING)
        client_rails_lose(link, rail);
    return status;
}

static struct client_rail *unused_rail(struct verbs_link *link)
{
    for (uint32_t i = 0; i < VERBS_MOST_RAILS; i++) {
        if (link->rails.items[i].trial.state == TRIAL_IDLE && link->rails.items[i].moves == 0)
            return &link->rails.items[i];
    }
    return NULL;
}

static enum status begin(struct verbs_link *link, struct client_rail *rail, struct pair_index index,
                         struct error *err)
{
    if (trial_begin(link, &rail->trial, index, err) == STATUS_OK)
        return advance(link, rail, err);
    rail->trial.ports.index = index;
    client_rails_lose(link, rail);
    return err->status;
}

static struct pair_cover covered(const struct verbs_link *link)
{
    struct pair_cover cover = {0};

    for (uint32_t i = 0; i < VERBS_MOST_RAILS; i++) {
        if (link->rails.items[i].trial.state != TRIAL_IDLE)
            pair_cover_add(&cover, link->rails.items[i].trial.ports.index);
    }
    return cover;
}

/* A rail from before there was a second pair of ports would end the session if it failed. */
static void retire_if_vital(struct verbs_link *link, struct client_rail *rail)
{
    if (rail->trial.state != TRIAL_READY || rail->dispensable || !link->link.reroutes)
        return;
    set_ready(link, rail, false);
    if (rail->moves == 0) {
        close_rail(link, rail, false);
        link->rails.plan_ns = 0;
    }
}

void client_rails_tend(struct verbs_link *link, uint64_t now_ns)
{
    struct client_rail *rail;
    struct pair_index index;
    struct error ignored;

    if (!link->rails.wanted || link->rails.revoked)
        return;
    for (uint32_t i = 0; i < VERBS_MOST_RAILS; i++) {
        advance(link, &link->rails.items[i], &ignored);
        retire_if_vital(link, &link->rails.items[i]);
    }
    if (now_ns < link->rails.plan_ns)
        return;
    /* Each turn either covers a port or makes a pair pause. */
    while ((rail = unused_rail(link)) &&
           pairs_next(&link->pairs, covered(link), link->way.ports.index.remote, now_ns, &index))
        begin(link, rail, index, &ignored);
    link->rails.plan_ns = now_ns + PLAN_EVERY_NS;
}

/*
 * Asks for a rail on the way's own pair of ports. That one waits only for a message, which wakes
 * the caller. Nothing would wake it for the steps of a rail on another pair.
 */
enum status client_rails_await(struct verbs_link *link, struct error *err)
{
    struct client_rails *rails = &link->rails;

    if (rails->revoked)
        return FAIL(err, STATUS_UNAVAILABLE, "the server was cut off from all buffers");
    rails->wanted = true;
    for (uint32_t i = 0; i < VERBS_MOST_RAILS; i++) {
        if (rails->items[i].trial.state == TRIAL_ASKED && !rails->items[i].probed)
            return STATUS_PENDING;
    }
    if (rails->refused_ns != 0 && clock_now_ns() - rails->refused_ns < ASK_AGAIN_NS)
        return FAIL(err, STATUS_LIMIT, "%s", rails->refusal.text);

    struct client_rail *rail = unused_rail(link);
    enum status status = rail ? begin(link, rail, link->way.ports.index, err) : STATUS_OK;
    return status == STATUS_OK ? STATUS_PENDING : status;
}

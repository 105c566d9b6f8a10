#include "tests/support/history.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

#include "proto/base/bytes.h"

enum { MOST_FLOATING = 2048, SEEN_SIZE = 1 << 18 };

struct state {
    uint32_t done[HISTORY_LINES];
    uint32_t value;             /* the id of the write, or the count; 0 if absent */
    const struct event *expiry; /* the event that set the value's expiry, or NULL */
    uint64_t latest_began;      /* of the events that are placed */
};

static struct {
    const struct key_history *history;
    const struct event *lines[HISTORY_LINES][HISTORY_MOST_EVENTS];
    uint64_t first_end[HISTORY_LINES][HISTORY_MOST_EVENTS + 1]; /* in a line from here on */
    uint32_t lengths[HISTORY_LINES];
    const struct event *floating[MOST_FLOATING];
    bool landed[MOST_FLOATING];
    uint32_t barriers[MOST_FLOATING]; /* it cannot land after this event of its line */
    uint32_t floating_count;
    uint64_t salt;
    uint64_t seen[SEEN_SIZE]; /* a cache of dead ends */
} search;

/* After a crash that may have lost a touch, the value may expire at any time or never. */
static const struct event unknown_expiry;

static bool is_answer(const struct event *event)
{
    return event->status <= KVD_VERSION_MISMATCH && event->action != ACT_EVICT;
}

bool event_floats(const struct event *event)
{
    return event->action == ACT_EVICT ||
           (event->action >= ACT_PUT &&
            (event->status == KVD_TIMEOUT || event->status == KVD_OUTCOME_UNKNOWN));
}

static bool stores(const struct event *event)
{
    return event->action >= ACT_PUT && event->action <= ACT_SWAP;
}

static bool removes(const struct event *event)
{
    return event->action == ACT_DELETE || (event->action >= ACT_CLEAR && event->action <= ACT_WIPE);
}

/* The last moment at which it can take effect. */
static uint64_t last_chance(const struct event *event)
{
    return event_floats(event) && event->action != ACT_EVICT ? UINT64_MAX : event->ended;
}

static bool may_have_expired(const struct event *expiry, const struct event *seer)
{
    return expiry == &unknown_expiry ||
           (expiry && expiry->ttl_ms && seer->peak_ms >= expiry->earliest_ms + expiry->ttl_ms);
}

static bool must_have_expired(const struct event *expiry, const struct event *seer)
{
    return expiry && expiry->ttl_ms && seer->earliest_ms >= expiry->latest_ms + expiry->ttl_ms;
}

static bool condition_holds(const struct event *event, uint32_t value)
{
    switch (event->action) {
    case ACT_GET:
    case ACT_SWAP:
        return value != 0 && value == event->value;
    case ACT_ADD:
        return value == 0;
    case ACT_EXISTS:
    case ACT_TOUCH:
    case ACT_DELETE:
        return value != 0;
    default:
        return true;
    }
}

static bool result_is_right(const struct event *event, uint32_t value)
{
    switch (event->status) {
    case KVD_NOT_FOUND:
        return value == 0 && !condition_holds(event, value);
    case KVD_EXISTS:
        return value != 0 && event->action == ACT_ADD;
    case KVD_VERSION_MISMATCH:
        return value != 0 && value != event->value && event->action == ACT_SWAP;
    default:
        return event->action == ACT_INCR ? event->value == value + 1
                                         : condition_holds(event, value);
    }
}

static void take_effect(struct state *state, const struct event *event)
{
    if (stores(event) || event->action == ACT_TOUCH || removes(event))
        state->expiry = removes(event) ? NULL : event;
    if (stores(event) || removes(event))
        state->value = removes(event) ? 0 : event->id;
    state->value += event->action == ACT_INCR;
}

static uint64_t mix(uint64_t hash, uint64_t more)
{
    hash = (hash ^ more) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

static bool explore(struct state state);

static bool go_on_unchanged(struct state state, const struct event *event)
{
    state.done[event->line]++;
    state.latest_began = MAX(state.latest_began, event->began);
    return explore(state);
}

static bool go_on_after(struct state state, const struct event *event)
{
    if (event->status == KVD_OK)
        take_effect(&state, event);
    return go_on_unchanged(state, event);
}

static bool fits_as_it_is(const struct state *state, const struct event *event)
{
    return (!must_have_expired(state->expiry, event) || event->action == ACT_PUT) &&
           result_is_right(event, state->value);
}

static bool place(struct state state, const struct event *event)
{
    bool may_be_gone = state.value != 0 && may_have_expired(state.expiry, event);
    bool finds_nothing = event->status == KVD_NOT_FOUND || event->action == ACT_CLEAR;

    /* What finds a value expired leaves it be, so a clock that goes back may revive it. */
    if (may_be_gone && finds_nothing && search.history->clock_goes_back &&
        go_on_unchanged(state, event))
        return true;
    if (fits_as_it_is(&state, event))
        return go_on_after(state, event);
    if (!may_be_gone || !result_is_right(event, 0))
        return false;
    state.value = 0;
    state.expiry = NULL;
    return go_on_after(state, event);
}

/*
 * A floating event matters only to an event that would not fit without it, so it lands just before
 * that one. The longest chain that can matter has these steps, each of which may be left out.
 */
enum step { STEP_REMOVE, STEP_STORE, STEP_TOUCH, STEP_NONE };

static bool helps(enum step step, const struct event *floating, const struct state *state,
                  const struct event *event)
{
    bool needs_value =
        event->status == KVD_OK && (event->action == ACT_GET || event->action == ACT_SWAP);
    bool needs_absence =
        event->status == KVD_NOT_FOUND || (event->status == KVD_OK && event->action == ACT_ADD);

    if (step == STEP_REMOVE)
        return state->value != 0 && (removes(floating) || may_have_expired(floating, event));
    if (step == STEP_TOUCH)
        return floating->action == ACT_TOUCH && must_have_expired(state->expiry, event);
    if (floating->action == ACT_INCR)
        return state->value < event->value || (state->value == 0 && !needs_absence);
    return stores(floating) && !needs_absence && (!needs_value || floating->id == event->value);
}

/* What a chain of floating events leads up to, and how far it has come. */
struct chain {
    const struct event *event;
    uint64_t horizon;
    enum step step;
    uint32_t least_line; /* of its next increment, since their order makes no difference */
};

static bool place_after_floating(struct state state, struct chain chain);

static bool land(struct state state, uint32_t index, struct chain chain)
{
    const struct event *floating = search.floating[index];

    if (!condition_holds(floating, state.value) &&
        !(floating->action == ACT_ADD && may_have_expired(state.expiry, chain.event)))
        return false;
    take_effect(&state, floating);
    if (floating->action != ACT_INCR)
        chain.step++;
    else if (search.barriers[index] != UINT32_MAX)
        chain.least_line = floating->line;
    search.landed[index] = true;
    bool found = place(state, chain.event) || place_after_floating(state, chain);
    search.landed[index] = false;
    return found;
}

static bool is_barred(const struct state *state, uint32_t index)
{
    return state->done[search.floating[index]->line] > search.barriers[index];
}

/*
 * Increments are all alike, and so are removals, but for their barriers. So only the first of each
 * line is tried, and one with no barrier is kept for later while there is any that has one.
 */
static bool land_any(struct state state, struct chain chain)
{
    uint32_t tried_lines = 0;
    uint32_t unbarred = UINT32_MAX;

    for (uint32_t i = 0; i < search.floating_count; i++) {
        const struct event *floating = search.floating[i];

        if (search.landed[i] || floating->began > chain.horizon || is_barred(&state, i) ||
            last_chance(floating) < state.latest_began ||
            !helps(chain.step, floating, &state, chain.event))
            continue;
        if (floating->action == ACT_INCR || (removes(floating) && floating->action != ACT_EVICT)) {
            if (search.barriers[i] == UINT32_MAX) {
                unbarred = MIN(unbarred, i);
                continue;
            }
            bool is_first = !(tried_lines >> floating->line & 1);
            tried_lines |= 1U << floating->line;
            if (!is_first || floating->line < chain.least_line)
                continue;
        }
        if (land(state, i, chain))
            return true;
    }
    return tried_lines == 0 && unbarred != UINT32_MAX && land(state, unbarred, chain);
}

static bool place_after_floating(struct state state, struct chain chain)
{
    for (; chain.step < STEP_NONE; chain.step++)
        if (land_any(state, chain))
            return true;
    return false;
}

static bool wrote(const struct event *event)
{
    return (event->status == KVD_OK || event_floats(event)) &&
           (stores(event) || removes(event) || event->action == ACT_INCR);
}

static const struct event *expiry_after_crash(const struct event *write, const struct event *crash)
{
    for (size_t i = 0; i < search.history->count; i++) {
        const struct event *touch = search.history->events[i];

        if (touch->action == ACT_TOUCH && touch->began < crash->began &&
            last_chance(touch) > write->began && (touch->status == KVD_OK || event_floats(touch)))
            return &unknown_expiry;
    }
    return write;
}

/* The key goes back to what `write` left, or with NULL to absence. */
static bool go_back_to(struct state state, const struct event *write, const struct event *crash)
{
    uint32_t unseen_increments = 0;
    bool absent = !write || removes(write);

    state.value = absent ? 0 : search.history->counter ? write->value : write->id;
    state.expiry = absent || search.history->counter ? NULL : expiry_after_crash(write, crash);
    for (uint32_t i = 0; i < search.floating_count; i++)
        unseen_increments +=
            search.floating[i]->action == ACT_INCR && search.floating[i]->began < crash->began;
    for (uint32_t more = 0; more <= unseen_increments; more++, state.value++)
        if (go_on_after(state, crash))
            return true;
    return false;
}

/* A crash may go back to any write, unless a safe one certainly came after that. */
static bool place_rollback(struct state state, const struct event *crash)
{
    const struct key_history *history = search.history;
    uint64_t safe_began = 0;

    if (go_on_after(state, crash))
        return true;
    for (size_t i = 0; i < history->count; i++) {
        const struct event *write = history->events[i];

        if (write->safe && write->status == KVD_OK && wrote(write) && write->action < ACT_CLEAR &&
            write->ended < crash->began)
            safe_began = MAX(safe_began, write->began);
    }
    for (size_t i = 0; i < history->count && history->events[i]->began < crash->began; i++) {
        const struct event *write = history->events[i];
        bool has_no_sum = write->action == ACT_INCR && event_floats(write);

        if (wrote(write) && !has_no_sum && last_chance(write) > safe_began &&
            go_back_to(state, write, crash))
            return true;
    }
    return safe_began == 0 && go_back_to(state, NULL, crash);
}

/* After such an event, nothing shows whether a floating one took effect before it. */
static bool settles_value(const struct event *event)
{
    return event->status == KVD_NOT_FOUND ||
           (event->status == KVD_OK && event->action != ACT_EXISTS && event->action != ACT_TOUCH);
}

/* Whether an eviction that can still land no longer could after this event. */
static bool outlasts_an_eviction(const struct state *state, const struct event *event)
{
    for (uint32_t i = 0; i < search.floating_count; i++) {
        uint64_t last = last_chance(search.floating[i]);

        if (!search.landed[i] && last >= state->latest_began && last < event->began)
            return true;
    }
    return false;
}

/* An event that fits may still have found another value, which only a later event shows. */
static bool may_need_floating(const struct state *state, const struct event *event)
{
    /* Which value a touch found decides what expires later. */
    return !fits_as_it_is(state, event) || event->action == ACT_TOUCH ||
           (!settles_value(event) && outlasts_an_eviction(state, event));
}

static bool place_somehow(struct state state, const struct event *event, uint64_t horizon)
{
    if (event->action == ACT_ROLLBACK)
        return place_rollback(state, event);
    if (place(state, event))
        return true;
    if (may_need_floating(&state, event) &&
        place_after_floating(state, (struct chain){event, horizon, STEP_REMOVE, 0}))
        return true;
    if (!search.history->forgets || state.value == 0 ||
        (fits_as_it_is(&state, event) && event->action != ACT_TOUCH))
        return false;
    state.value = 0;
    state.expiry = NULL;
    return place_somehow(state, event, horizon);
}

static bool explore(struct state state)
{
    uint64_t horizon = UINT64_MAX;
    uint64_t hash = mix(search.salt, state.value);

    for (uint32_t i = 0; i < search.floating_count; i++)
        if (search.landed[i] && !is_barred(&state, i))
            hash = mix(hash, search.floating[i]->id);
    hash = mix(hash, state.expiry ? state.expiry->id + UINT64_C(1) : 0);
    for (int i = 0; i < HISTORY_LINES; i++) {
        horizon = MIN(horizon, search.first_end[i][state.done[i]]);
        hash = mix(hash, state.done[i]);
    }
    if (horizon == UINT64_MAX)
        return true;
    if (search.seen[hash % SEEN_SIZE] == hash)
        return false;
    for (int i = 0; i < HISTORY_LINES; i++) {
        const struct event *event =
            state.done[i] < search.lengths[i] ? search.lines[i][state.done[i]] : NULL;

        if (event && event->began < horizon && place_somehow(state, event, horizon))
            return true;
    }
    search.seen[hash % SEEN_SIZE] = hash;
    return false;
}

/* The place in its line of the first later event of its handle that settles the value. */
static uint32_t find_barrier(const struct event *floating)
{
    /* A get shows the value but not its expiry, so a touch before it may still matter later. */
    if (floating->handle == 0 || floating->action == ACT_TOUCH)
        return UINT32_MAX;
    for (uint32_t at = 0; at < search.lengths[floating->line]; at++) {
        const struct event *event = search.lines[floating->line][at];

        if (event->began > floating->began && event->handle == floating->handle &&
            settles_value(event))
            return at;
    }
    return UINT32_MAX;
}

bool history_is_linearizable(const struct key_history *history)
{
    search.history = history;
    search.floating_count = 0;
    /* With a number that a value can be, one search's hashes would recur in the next. */
    search.salt = mix(search.salt, UINT64_MAX);
    memset(search.lengths, 0, sizeof search.lengths);
    assert(history->count <= HISTORY_MOST_EVENTS);
    for (size_t i = 0; i < history->count; i++) {
        const struct event *event = history->events[i];

        assert(event->status != KVD_PENDING && search.floating_count < MOST_FLOATING);
        if (is_answer(event))
            search.lines[event->line][search.lengths[event->line]++] = event;
        else if (event_floats(event))
            search.floating[search.floating_count++] = event;
    }
    for (int i = 0; i < HISTORY_LINES; i++) {
        search.first_end[i][search.lengths[i]] = UINT64_MAX;
        for (uint32_t at = search.lengths[i]; at-- > 0;)
            search.first_end[i][at] = MIN(search.first_end[i][at + 1], search.lines[i][at]->ended);
    }
    for (uint32_t i = 0; i < search.floating_count; i++)
        search.barriers[i] = find_barrier(search.floating[i]);
    return explore((struct state){.value = 0});
}

/* The id of the value whose version it was told, or 0. */
static uint32_t versioned_value(const struct event *event)
{
    if (event->status != KVD_OK)
        return 0;
    return event->action == ACT_GET ? event->value : stores(event) ? event->id : 0;
}

bool history_has_sound_versions(const struct key_history *history)
{
    for (size_t i = 0; i < history->count && !history->counter; i++) {
        const struct event *event = history->events[i];

        for (size_t j = 0; j < i && versioned_value(event); j++) {
            const struct event *other = history->events[j];

            if (versioned_value(other) && (versioned_value(event) == versioned_value(other)) !=
                                              (event->version == other->version))
                return false;
        }
    }
    return true;
}

bool history_has_rising_versions(const struct key_history *history)
{
    for (size_t i = 0; i < history->count && !history->counter; i++) {
        const struct event *write = history->events[i];

        for (size_t j = 0; j < i && stores(write) && versioned_value(write); j++) {
            const struct event *other = history->events[j];

            if (versioned_value(other) && other->ended < write->began &&
                other->version >= write->version)
                return false;
        }
    }
    return true;
}

void history_print(const struct key_history *history)
{
    static const char *const names[] = {"get",    "exists", "put",   "add",   "swap", "touch",
                                        "delete", "incr",   "clear", "evict", "wipe", "rollback"};

    for (size_t i = 0; i < history->count; i++) {
        const struct event *event = history->events[i];

        printf("  #%u line %u %s [%" PRIu64 ", %" PRIu64 "] clock [%" PRIu64 ", %" PRIu64
               "], size %u, ttl %" PRIu64 ", value %u, version %" PRIu64 "%s: %s\n",
               event->id, event->line, names[event->action], event->began, event->ended,
               event->earliest_ms, event->latest_ms, event->size, event->ttl_ms, event->value,
               event->version, event->safe ? ", safe" : "", kvd_strerror(event->status));
    }
}

#include "daemon/front/memcached/commands/plan.h"

#include "daemon/front/memcached/commands/state.h"
#include "daemon/front/memcached/commands/words.h"

_Static_assert((int)MC_MAX_DIGITS <= (int)FRONT_MADE_VALUE_SIZE, "a plan can hold any number");

void mc_refuse_value(struct mc_request *request, const char *line)
{
    /* As in memcached, a set that fails this way must not leave the older value to be read. */
    bool deletes =
        mc_has(request, MC_META) || (request->mode == MC_SET && !mc_has(request, MC_IF_CAS));

    request->verb = deletes ? MC_DELETE : MC_SAY;
    request->mode = MC_SET;
    request->options &= MC_NOREPLY | MC_BASE64;
    request->head.value = bytes_of(NULL, 0);
    request->line = line;
}

static void set_expiry(struct wire_op *op, uint64_t expires_at_ms)
{
    op->expires_at_ms = expires_at_ms;
    if (expires_at_ms != 0)
        op->options |= OP_EXPIRES_AT;
}

static void set_flags(struct wire_op *op, uint32_t flags, unsigned marks)
{
    op->options |= OP_FLAGS;
    op->flags = flags;
    op->marks = (uint8_t)marks;
}

static void require_version(struct wire_op *op, uint64_t version)
{
    op->options |= OP_IF_VERSION;
    op->if_version = version;
}

static void make_put(struct wire_op *op, struct bytes value)
{
    op->code = OP_PUT;
    op->options |= OP_VALUE;
    op->value = value;
}

static void plan_store(const struct mc_request *request, uint64_t now_ms, struct wire_op *op)
{
    make_put(op, request->head.value);
    set_expiry(op, mc_expiry_ms(request->exptime, now_ms));
    if (request->flags != 0)
        set_flags(op, request->flags, 0);
    if (mc_has(request, MC_IF_CAS))
        require_version(op, request->cas);
    else if (request->mode == MC_ADD)
        op->options |= OP_IF_ABSENT;
    else if (request->mode == MC_REPLACE)
        op->options |= OP_IF_PRESENT;
}

static void plan_read(const struct mc_request *request, struct wire_op *op)
{
    bool only_looks = mc_reads(request)
                          ? mc_has(request, MC_NO_BUMP) && !mc_has(request, MC_WITH_VALUE)
                          : request->verb == MC_STORE && !mc_extends(request);

    op->code = only_looks ? OP_STAT : OP_GET;
    op->options = OP_DETAILS;
}

void mc_plan_first(const struct front_request *head, struct bytes key, uint64_t now_ms,
                   struct wire_op *op)
{
    const struct mc_request *request = mc_request_of(head);

    op->key = key;
    op->value = bytes_of(NULL, 0);
    op->options = 0;
    if (head->kind != FRONT_WRITE) {
        plan_read(request, op);
    } else if (request->verb == MC_STORE) {
        plan_store(request, now_ms, op);
    } else if (request->verb == MC_TOUCH) {
        op->code = OP_TOUCH;
        set_expiry(op, mc_expiry_ms(request->exptime, now_ms));
    } else {
        op->code = OP_DELETE;
        if (mc_has(request, MC_IF_CAS))
            require_version(op, request->cas);
    }
}

uint64_t mc_expiry_at(const struct mc_request *request, const struct front_outcome *read,
                      char letter, uint64_t now_ms)
{
    uint64_t expires_at_ms = read->expires_at_ms;

    if (!mc_has(request, MC_META) && read->created)
        return mc_expiry_ms(request->vivify, now_ms);
    if (!mc_has(request, MC_META))
        return mc_has(request, MC_EXPTIME) ? mc_expiry_ms(request->exptime, now_ms) : expires_at_ms;
    for (const char *at = request->letters; *at && *at != letter; at++) {
        if (*at == 'T')
            expires_at_ms = mc_expiry_ms(request->exptime, now_ms);
        else if (*at == 'N' && read->created)
            expires_at_ms = mc_expiry_ms(request->vivify, now_ms);
    }
    return expires_at_ms;
}

/* Makes the write depend on what was read, and gives it the expiry that the request asks for. */
static void follow_read(const struct mc_request *request, uint64_t now_ms, struct front_plan *plan)
{
    if (plan->outcome.created)
        plan->write.options |= OP_IF_ABSENT;
    else
        require_version(&plan->write, plan->outcome.version);

    if (plan->outcome.created || (mc_has(request, MC_EXPTIME) && request->verb != MC_STORE))
        set_expiry(&plan->write, mc_expiry_at(request, &plan->outcome, 0, now_ms));
    else
        plan->write.options |= OP_KEEP_EXPIRY;
}

static bool is_due_for_recache(const struct mc_request *request, const struct front_outcome *read,
                               uint64_t now_ms)
{
    if (!mc_has(request, MC_RECACHE))
        return false;

    uint64_t expires_at_ms = mc_expiry_at(request, read, 'R', now_ms);
    return expires_at_ms != 0 &&
           mc_seconds_left(expires_at_ms, now_ms) <
               mc_seconds_left(mc_expiry_ms(request->recache, now_ms), now_ms);
}

static void plan_get(const struct mc_request *request, uint64_t now_ms, struct front_plan *plan)
{
    struct front_outcome *read = &plan->outcome;
    unsigned marks = read->marks;

    if (mc_has(request, MC_META) && !(marks & MC_MARK_WON) &&
        (read->created || (marks & MC_MARK_STALE) || is_due_for_recache(request, read, now_ms))) {
        read->notes |= MC_NOTE_WON;
        marks |= MC_MARK_WON;
    }
    if (mc_has(request, MC_WITH_HIT) && !mc_has(request, MC_NO_BUMP))
        marks |= MC_MARK_HIT;

    if (read->created)
        make_put(&plan->write, bytes_of(NULL, 0));
    else if (marks != read->marks || mc_has(request, MC_EXPTIME))
        plan->write.code = OP_TOUCH;
    set_flags(&plan->write, read->flags, marks);
}

static bool cas_matches(const struct mc_request *request, const struct front_outcome *read)
{
    return !mc_has(request, MC_IF_CAS) || request->cas == read->version;
}

static enum status plan_arithmetic(const struct mc_request *request, struct bytes value,
                                   struct front_plan *plan)
{
    struct front_outcome *read = &plan->outcome;
    uint64_t number;

    if (read->created) {
        number = request->initial;
    } else {
        if (read->size > 0 && !cas_matches(request, read))
            return STATUS_VERSION_MISMATCH;
        if (!mc_read_u64(value, &number))
            return STATUS_NOT_A_NUMBER;
        if (request->mode == MC_INCR)
            number += request->delta;
        else
            number -= MIN(number, request->delta);
    }
    read->size = (uint32_t)(mc_write_number(plan->made_value, number) - plan->made_value);
    make_put(&plan->write, bytes_of(plan->made_value, read->size));
    /* memcached keeps the marks of a number that it can change in place. */
    set_flags(&plan->write, read->flags, read->size <= value.size ? read->marks : 0);
    return STATUS_OK;
}

/* md with I, append and prepend: the value is written again, and so gets a new version. */
static enum status plan_rewrite(const struct mc_request *request, size_t max_value,
                                struct front_plan *plan)
{
    const struct front_outcome *read = &plan->outcome;
    bool invalidates = request->verb == MC_DELETE;

    if (!cas_matches(request, read))
        return STATUS_VERSION_MISMATCH;
    if (!invalidates && read->size + request->head.value.size > max_value)
        return STATUS_EXISTS;
    plan->keeps_value = true;
    *(request->mode == MC_PREPEND ? &plan->before : &plan->after) = request->head.value;
    make_put(&plan->write, bytes_of(NULL, 0));
    set_flags(&plan->write, read->flags,
              invalidates ? MC_MARK_STALE | (read->marks & MC_MARK_HIT) : 0);
    return STATUS_OK;
}

/* ms with C and I also takes a value with an older cas unique, but marks it as stale. */
static enum status plan_late_store(const struct mc_request *request, struct front_plan *plan)
{
    if (request->cas > plan->outcome.version)
        return STATUS_VERSION_MISMATCH;
    make_put(&plan->write, request->head.value);
    set_flags(&plan->write, request->flags, MC_MARK_STALE | (plan->outcome.marks & MC_MARK_WON));
    return STATUS_OK;
}

void mc_plan_rest(const struct front_context *context, const struct front_request *head,
                  const struct wire_reply *read, struct front_plan *plan)
{
    const struct mc_request *request = mc_request_of(head);
    uint64_t now_ms = context->unix_ms;
    struct front_outcome *outcome = &plan->outcome;

    *plan = (struct front_plan){.outcome = front_outcome_of(read)};
    if (read->status == STATUS_NOT_FOUND && mc_has(request, MC_VIVIFY) &&
        (request->verb == MC_GET || request->verb == MC_ARITHMETIC))
        *outcome = (struct front_outcome){.created = true};
    if (outcome->status != STATUS_OK || request->verb == MC_DEBUG)
        return;

    if (request->verb == MC_GET) {
        plan_get(request, now_ms, plan);
    } else if (request->verb == MC_ARITHMETIC) {
        outcome->status = plan_arithmetic(request, read->payload, plan);
    } else if (request->verb == MC_DELETE || mc_extends(request)) {
        outcome->status = plan_rewrite(request, mc_worker_of(context)->max_value, plan);
    } else if (request->cas == outcome->version) {
        plan_store(request, now_ms, &plan->write);
        return;
    } else {
        outcome->status = plan_late_store(request, plan);
    }
    follow_read(request, now_ms, plan);
}

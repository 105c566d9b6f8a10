#include "daemon/serve/attendance.h"

#include <stdio.h>

#include "daemon/serve/admission.h"
#include "daemon/serve/lane_private.h"
#include "daemon/serve/session_private.h"
#include "proto/base/clock.h"

bool attendance_wants(const struct attendance *attendance, uint64_t serial, const struct user *user)
{
    return !attendance->is_full && serial > attendance->last &&
           (!attendance->asker->rule || user == attendance->asker);
}

void attendance_add(struct attendance *attendance, uint64_t serial, const struct session_row *row)
{
    attendance->is_full = !session_row_encode(attendance->rows, row);
    if (!attendance->is_full)
        attendance->last = serial;
}

/* A session's lanes are freed only after it has left the list, whose lock is held. */
static void add_session(struct session *session, void *context)
{
    const struct session_private *own = session->own;

    if (!attendance_wants(context, own->serial, own->user) ||
        session->link->transport == TRANSPORT_LOCAL)
        return;

    struct session_row row = {.is_member = own->is_member,
                              .age_ms =
                                  (session->server->config.now_ns() - own->opened_ns) / NS_PER_MS};
    snprintf(row.address, sizeof row.address, "%s", session->peer);
    snprintf(row.link, sizeof row.link, "%s", transport_name(session_transport(session)));
    memcpy(row.user, own->user->name, sizeof row.user);
    for (const struct lane_private *lane = own->last_ready; lane; lane = lane->ready_before) {
        row.ops += counter_read(&lane->ops);
        row.bytes_in += counter_read(&lane->base.holder.meter.bytes_in);
        row.bytes_out += counter_read(&lane->base.holder.meter.bytes_out);
    }
    attendance_add(context, own->serial, &row);
}

enum status attendance_answer(struct lane_private *lane, const struct wire_op *op,
                              struct encoder *payload, struct wire_reply *reply)
{
    struct worker *worker = &lane->worker->base;
    struct attendance attendance = {.asker = lane->user, .last = op->number, .rows = payload};

    if (!(op->options & OP_OF_FRONT))
        admission_visit(worker->server, add_session, &attendance);
    else if (worker->attendant)
        worker->attendant->add_all(worker->attendant, &attendance);
    reply->fields = REPLY_NUMBER;
    reply->number = attendance.is_full ? attendance.last : 0;
    reply->payload = encoded(payload);
    return STATUS_OK;
}

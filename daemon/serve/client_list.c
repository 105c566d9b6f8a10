#include "daemon/serve/client_list.h"

#include <stdio.h>

#include "daemon/serve/admission.h"
#include "daemon/serve/lane_private.h"
#include "daemon/serve/session_private.h"
#include "proto/base/clock.h"

bool client_list_wants(const struct client_list *list, uint64_t serial, const struct user *user)
{
    return !list->is_full && serial > list->last && (!list->asker->rule || user == list->asker);
}

void client_list_add(struct client_list *list, uint64_t serial, const struct session_row *row)
{
    list->is_full = !session_row_encode(list->rows, row);
    if (!list->is_full)
        list->last = serial;
}

/* A session's lanes are freed only after it has left the list, whose lock is held. */
static void add_session(struct session *session, void *context)
{
    const struct session_private *own = session->own;

    if (!client_list_wants(context, own->serial, own->user) ||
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
    client_list_add(context, own->serial, &row);
}

enum status client_list_answer(struct lane_private *lane, const struct wire_op *op,
                               struct encoder *payload, struct wire_reply *reply)
{
    struct worker *worker = &lane->worker->base;
    struct client_list list = {.asker = lane->user, .last = op->number, .rows = payload};

    if (!(op->options & OP_OF_FRONT))
        admission_visit(worker->server, add_session, &list);
    else if (worker->lister)
        worker->lister->add_all(worker->lister, &list);
    reply->fields = REPLY_NUMBER;
    reply->number = list.is_full ? list.last : 0;
    reply->payload = encoded(payload);
    return STATUS_OK;
}

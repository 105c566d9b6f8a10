/*
 * What a session learns as its node goes. A node that stops cleanly names each lane's last reply
 * frame. Once a lane has read that far, its operations that have no reply have not run.
 */
#include "client/lib/session/transfers_private.h"

bool client_session_take_farewell(struct client_session *session, const struct farewell *farewell)
{
    if (farewell->workers != session->workers)
        return false;
    for (uint32_t i = 0; i < session->workers; i++)
        if (session->lanes[i])
            session->lanes[i]->last_reply = farewell->last_replies[i];
    session->had_farewell = true;
    return true;
}

static void finish_and_fail(struct client_session *session, const struct error *cause)
{
    static const struct error stopped = {STATUS_UNAVAILABLE,
                                         "kvd has stopped; start it again, or see its log"};

    LIST_EACH (at, &session->active)
        if (client_lane_at(at)->transfers)
            transfers_finish_arrived(client_lane_at(at));
    client_session_fail(session, session->had_farewell ? &stopped : cause);
}

bool client_session_part(struct client_session *session)
{
    LIST_EACH (at, &session->active) {
        const struct client_lane *lane = client_lane_at(at);
        if (client_lane_is_busy(lane) && !client_lane_has_heard_all(lane))
            return false;
    }
    finish_and_fail(session, NULL);
    return true;
}

/* A send to a node that has gone may fail before anything has read what the node said last. */
static void look_for_farewell(struct client_session *session)
{
    struct link *link = session->link;
    struct error ignored;

    for (;;) {
        struct control message;
        struct bytes bytes;

        link->ops->receive(link, true, &ignored);
        if (link->ops->receive_control(link, &bytes, &ignored) != STATUS_OK)
            return;
        if (control_decode(bytes, &message) && message.type == CONTROL_FAREWELL)
            client_session_take_farewell(session, &message.farewell);
    }
}

void client_session_lose_link(struct client_session *session, const struct error *cause)
{
    struct error err;

    if (cause->status != STATUS_UNAVAILABLE) {
        client_session_fail(session, cause);
        return;
    }
    /* A link may hold back what lies behind a frame until that frame's lane has taken it. */
    for (bool arrived = true; arrived;) {
        arrived = false;
        look_for_farewell(session);
        LIST_EACH (at, &session->active) {
            if (client_lane_receive(client_lane_at(at), false, &arrived, &err) != STATUS_OK) {
                client_session_fail(session, &err);
                return;
            }
        }
    }
    finish_and_fail(session, cause);
}

#include "daemon/link/shm/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/bulk/copy.h"
#include "daemon/link/shm/shares.h"
#include "daemon/serve/lane.h"
#include "proto/base/clock.h"
#include "proto/link/shm.h"

enum { MESSAGES_A_TURN = 64 };

struct shm_session {
    struct session session;
    struct watch watch;
    int passed_fd; /* that came with the message being handled, or -1 */
    struct region rings;
    _Atomic(struct shares *) shares;
    struct job free_job;
};

static struct shm_session *shm_of(struct session *session)
{
    return CONTAINER_OF(session, struct shm_session, session);
}

static bool send_control(struct session *session, struct bytes message)
{
    struct error err;

    return shm_send(shm_of(session)->watch.fd, message, -1, &err) == STATUS_OK;
}

static enum status send_rings(struct shm_session *shm, struct error *err)
{
    size_t size = (size_t)shm->session.server->config.workers * SHM_LANE_SIZE;

    if (shm->rings.address)
        return FAIL(err, STATUS_PROTOCOL, "the rings were asked for twice");
    enum status status = region_create_shared(&shm->rings, "kvd-rings", size, err);
    if (status != STATUS_OK)
        return status;
    status = shm_send(shm->watch.fd, bytes_of(&(uint8_t){SHM_RINGS}, 1), shm->rings.fd, err);
    close(shm->rings.fd);
    shm->rings.fd = -1;
    return status == STATUS_AGAIN ? FAIL(err, STATUS_PROTOCOL, "the client does not read") : status;
}

static enum status take_share(struct shm_session *shm, struct bytes message, struct error *err)
{
    if (!atomic_load(&shm->shares))
        atomic_store(&shm->shares, shares_open(&shm->session, shm->watch.fd));
    if (!atomic_load(&shm->shares))
        return FAIL(err, STATUS_LIMIT, "kvd's sessions.memory is used up; raise it");
    int fd = shm->passed_fd;
    shm->passed_fd = -1;
    return shares_take_message(atomic_load(&shm->shares), message, fd, err);
}

static enum status on_control(struct session *session, struct bytes message, struct error *err)
{
    switch (message.data[0]) {
    case SHM_RINGS:
        return send_rings(shm_of(session), err);
    case SHM_WAKE:
        if (message.size < 2 || message.data[1] >= session->server->config.workers ||
            !session->lanes[message.data[1]])
            break;
        lane_wake(session->lanes[message.data[1]]);
        return STATUS_OK;
    case SHM_SHARE_HOST:
    case SHM_SHARE_DEVICE:
    case SHM_UNSHARE:
        return take_share(shm_of(session), message, err);
    default:
        break;
    }
    return FAIL(err, STATUS_PROTOCOL, "a control message is malformed or out of place");
}

static void open_lane(struct session *session, struct lane *lane)
{
    static const struct error too_early = {STATUS_PROTOCOL, "ask for the rings before a lane"};
    const struct region *rings = &shm_of(session)->rings;

    if (rings->address)
        shm_place_rings(pointer_to(rings->address), lane->index, &lane->rings);
    session_lane_ready(session, lane, rings->address ? NULL : &too_early);
}

static void stop(struct session *session)
{
    loop_unwatch(session->owner, &shm_of(session)->watch);
}

/* The socket closes last: its end tells the client that we have let go of its buffers. */
static void free_now(struct job *job)
{
    struct shm_session *shm = CONTAINER_OF(job, struct shm_session, free_job);

    if (atomic_load(&shm->shares))
        shares_close(atomic_load(&shm->shares));
    region_unmap(&shm->rings);
    close(shm->watch.fd);
    free(shm);
}

static void destroy(struct session *session)
{
    struct shm_session *shm = shm_of(session);

    shm->free_job.run = free_now;
    if (atomic_load(&shm->shares))
        loop_post(&session->server->slow, &shm->free_job);
    else
        free_now(&shm->free_job);
}

static void wake_client(struct lane *lane)
{
    /* A socket that is full wakes it as well. */
    send_control(lane->session, bytes_of(&(uint8_t){SHM_WAKE}, 1));
}

static enum status borrow(struct holder *holder, const struct piece *piece, struct region *memory)
{
    struct lane *lane = lane_of(holder);
    struct shares *shares = atomic_load(&shm_of(lane->session)->shares);
    uint32_t claim = lane->borrowed > 0 ? CLAIM_COPYING : 0;

    if (!shares || !shares_borrow(shares, piece, memory))
        return STATUS_TRANSFER_FAILED;
    /* One claim covers all the pieces that are out, but a revoked one covers no more. */
    if (!atomic_compare_exchange_strong(&lane->rings.signals->claim, &claim, CLAIM_COPYING)) {
        shares_give_back(shares, piece);
        return STATUS_TRANSFER_FAILED;
    }
    lane->borrowed++;
    return STATUS_OK;
}

static void give_back(struct holder *holder, const struct piece *piece)
{
    struct lane *lane = lane_of(holder);

    if (--lane->borrowed == 0)
        atomic_fetch_and(&lane->rings.signals->claim, ~(uint32_t)CLAIM_COPYING);
    shares_give_back(atomic_load(&shm_of(lane->session)->shares), piece);
}

static struct pinning *pinning_of(struct holder *holder, const struct piece *piece)
{
    struct lane *lane = lane_of(holder);

    return shares_pinning(atomic_load(&shm_of(lane->session)->shares), piece);
}

static const struct session_link shm_link = {
    .transport = TRANSPORT_SHM,
    .park_ns = NS_PER_MS,
    .send_control = send_control,
    .on_control = on_control,
    .open_lane = open_lane,
    .stop = stop,
    .destroy = destroy,
    .wake_client = wake_client,
    .bulk.start_move = copy_start,
    .bulk.borrow = borrow,
    .bulk.give_back = give_back,
    .bulk.pinning_of = pinning_of,
};

static void read_messages(struct watch *watch, uint32_t events)
{
    struct shm_session *shm = CONTAINER_OF(watch, struct shm_session, watch);
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct bytes message;
    struct error err;

    (void)events;
    for (int i = 0; i < MESSAGES_A_TURN && shm->session.state != SESSION_ENDED; i++) {
        enum status status = shm_receive(watch->fd, buffer, &message, &shm->passed_fd, &err);
        if (status != STATUS_OK) {
            if (status != STATUS_AGAIN)
                session_end(&shm->session, err.text);
            return;
        }
        session_receive(&shm->session, message);
        if (shm->passed_fd >= 0)
            close(shm->passed_fd);
    }
}

void shm_session_start(struct server *server, int socket)
{
    struct shm_session *shm = calloc(1, sizeof *shm);
    struct ucred client = {0};
    char peer[ENDPOINT_TEXT_SIZE];
    struct error err;

    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &client, &(socklen_t){sizeof client});
    snprintf(peer, sizeof peer, "process %d", client.pid);
    struct session_config config = {.link = &shm_link,
                                    .owner = &server->control,
                                    .frame_size = WIRE_MAX_FRAME,
                                    .link_bytes = sizeof *shm,
                                    .trusted = true,
                                    .peer = peer};
    if (!shm || session_start(&shm->session, server, &config, &err) != STATUS_OK) {
        log_warning("turned %s away: %s", peer, shm ? err.text : "out of memory");
        close(socket);
        free(shm);
        return;
    }
    shm->watch = (struct watch){.ready = read_messages, .fd = socket};
    if (loop_watch(&server->control, &shm->watch, EPOLLIN, &err) != STATUS_OK)
        session_end(&shm->session, err.text);
}

#include "client/lib/link/shm/shm.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/lib/link/wait.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"
#include "proto/link/shm.h"

enum key_state { KEY_FREE, KEY_OFFERED, KEY_SHARED, KEY_REFUSED, KEY_WITHDRAWING, KEY_WITHDRAWN };

enum { BUSY_RETRY_MS = 10, MOST_UNANSWERED = 32 /* so that neither end's socket fills */ };

struct shm_link {
    struct link link;
    struct region rings;
    uint32_t workers;
    bool revoked;
    int passed_fd;
    struct bytes control; /* held in `buffer` until it is taken */
    uint32_t unanswered;
    uint32_t unsent_wakes;
    bool wakes[WIRE_MAX_WORKERS];
    struct lane_signals *signals[WIRE_MAX_WORKERS];
    uint8_t keys[SHM_MAX_SHARES];
    uint8_t buffer[WIRE_MAX_CONTROL];
};

static struct shm_link *shm_of(struct link *link)
{
    return CONTAINER_OF(link, struct shm_link, link);
}

static enum status send_control(struct link *link, struct bytes message, struct error *err)
{
    enum status status = shm_send(link->fd, message, -1, err);

    if (status == STATUS_AGAIN)
        return FAIL(err, STATUS_UNAVAILABLE, "kvd has stopped reading its socket");
    return status;
}

static enum status receive_control(struct link *link, struct bytes *message, struct error *err)
{
    struct shm_link *shm = shm_of(link);

    (void)err;
    *message = shm->control;
    shm->control.size = 0;
    return message->size > 0 ? STATUS_OK : STATUS_AGAIN;
}

static enum status start(struct link *link, const struct welcome *welcome, const struct dial *dial,
                         struct error *err)
{
    struct shm_link *shm = shm_of(link);
    struct bytes answer;
    enum status status = send_control(link, bytes_of(&(uint8_t){SHM_RINGS}, 1), err);

    while (status == STATUS_OK && (status = link_take_control(link, &answer, err)) == STATUS_AGAIN)
        status = dial_wait_for_link(dial, link, err);
    if (status != STATUS_OK)
        return status;
    if (answer.data[0] != SHM_RINGS || shm->passed_fd < 0)
        return FAIL(err, STATUS_SYSTEM, "the rings did not arrive; raise ulimit -n");
    shm->workers = welcome->workers;
    status =
        region_map_shared(&shm->rings, shm->passed_fd, (size_t)shm->workers * SHM_LANE_SIZE, err);
    close(shm->passed_fd);
    shm->passed_fd = -1;
    return status;
}

static enum status open_lane(struct link *link, const struct lane_grant *grant,
                             const uint32_t *done, struct rings *rings, struct error *err)
{
    struct shm_link *shm = shm_of(link);

    (void)done;
    (void)err;
    shm_place_rings(pointer_to(shm->rings.address), grant->worker, rings);
    shm->signals[grant->worker] = rings->signals;
    return STATUS_OK;
}

static void send_nudge(struct link *link, const struct frame_header *nudge)
{
    struct shm_link *shm = shm_of(link);

    shm->unsent_wakes += !shm->wakes[nudge->worker];
    shm->wakes[nudge->worker] = true;
}

static enum status flush(struct link *link, struct error *err)
{
    struct shm_link *shm = shm_of(link);
    enum status status = STATUS_OK;

    for (uint32_t i = 0; shm->unsent_wakes > 0 && status == STATUS_OK; i++) {
        if (!shm->wakes[i])
            continue;
        status = shm_send(link->fd, bytes_of((uint8_t[]){SHM_WAKE, (uint8_t)i}, 2), -1, err);
        if (status == STATUS_OK) {
            shm->wakes[i] = false;
            shm->unsent_wakes--;
        }
    }
    link->blocked = status == STATUS_AGAIN;
    return link->blocked ? STATUS_OK : status;
}

static void take_answer(struct shm_link *shm, struct bytes message)
{
    struct decoder in = {.rest = bytes_of(message.data + 1, message.size - 1)};
    uint32_t key = decode_u32(&in);
    bool good = decode_u8(&in) == STATUS_OK;

    if (in.failed || key >= SHM_MAX_SHARES)
        return;
    shm->unanswered--;
    if (shm->keys[key] == KEY_OFFERED)
        shm->keys[key] = good ? KEY_SHARED : KEY_REFUSED;
    else if (shm->keys[key] == KEY_WITHDRAWING)
        shm->keys[key] = KEY_WITHDRAWN;
}

static enum status receive(struct link *link, bool thorough, struct error *err)
{
    struct shm_link *shm = shm_of(link);

    while (UNLIKELY(thorough) && shm->control.size == 0) {
        struct bytes message;
        int fd;
        enum status status = shm_receive(link->fd, shm->buffer, &message, &fd, err);
        if (status == STATUS_AGAIN)
            return flush(link, err);
        if (status != STATUS_OK)
            return status;

        if (fd >= 0 && shm->passed_fd < 0 && !shm->rings.address)
            shm->passed_fd = fd;
        else if (fd >= 0)
            close(fd);
        if (message.data[0] == SHM_ANSWER)
            take_answer(shm, message);
        else if (message.data[0] != SHM_WAKE)
            shm->control = message;
    }
    return STATUS_OK;
}

static enum status ask(struct shm_link *shm, const struct encoder *message, int fd,
                       struct error *err)
{
    enum status status = shm->unanswered >= MOST_UNANSWERED
                             ? STATUS_AGAIN
                             : shm_send(shm->link.fd, encoded(message), fd, err);

    shm->unanswered += status == STATUS_OK;
    return status;
}

static enum status offer(struct shm_link *shm, const struct region *region, struct share *share,
                         struct error *err)
{
    const uint8_t *unused = memchr(shm->keys, KEY_FREE, sizeof shm->keys);
    struct gpu_export exported;
    uint8_t buffer[sizeof exported + 32];
    struct encoder out = {.data = buffer, .capacity = sizeof buffer};

    if (!region->gpu && region->fd < 0)
        return FAIL(err, STATUS_UNSUPPORTED, "only memory from kvd_buffer_alloc() can be shared");
    if (!unused)
        return FAIL(err, STATUS_LIMIT, "too many buffers are shared");
    if (region->gpu && gpu_export(region->gpu, region->address, &exported, err) != STATUS_OK)
        return STATUS_UNSUPPORTED;

    uint32_t key = (uint32_t)(unused - shm->keys);
    encode_u8(&out, region->gpu ? SHM_SHARE_DEVICE : SHM_SHARE_HOST);
    encode_u32(&out, key);
    encode_u64(&out, region->size);
    if (region->gpu)
        shm_encode_export(&out, &exported);
    else
        madvise(pointer_to(region->address), MIN(region->size, (size_t)SHM_TOUCHED_BYTES),
                MADV_POPULATE_WRITE);
    enum status status = ask(shm, &out, region->fd, err);
    if (status != STATUS_OK)
        return status;
    shm->keys[key] = KEY_OFFERED;
    *share = (struct share){.key = key, .state = &shm->keys[key]};
    return STATUS_PENDING;
}

static enum status share(struct link *link, const struct region *region, struct share *share,
                         struct error *err)
{
    uint8_t *state = share->state;

    if (!state)
        return offer(shm_of(link), region, share, err);
    if (*state != KEY_REFUSED)
        return *state == KEY_SHARED ? STATUS_OK : STATUS_PENDING;
    *state = KEY_FREE;
    return FAIL(err, STATUS_LIMIT,
                "kvd could not map a buffer of ours, as at its limit of open files or of mappings; "
                "its log says why");
}

static enum status unshare_buffer(struct link *link, struct share *share)
{
    struct shm_link *shm = shm_of(link);
    uint8_t *state = share->state;

    if (!state || shm->revoked)
        return STATUS_OK;
    if (*state == KEY_SHARED) {
        uint8_t buffer[8];
        struct encoder out = {.data = buffer, .capacity = sizeof buffer};
        struct error ignored; /* the next receive() finds a broken socket */
        encode_u8(&out, SHM_UNSHARE);
        encode_u32(&out, share->key);
        if (ask(shm, &out, -1, &ignored) == STATUS_OK)
            *state = KEY_WITHDRAWING;
    }
    if (*state != KEY_WITHDRAWN && *state != KEY_REFUSED)
        return *state == KEY_WITHDRAWING ? STATUS_PENDING : STATUS_AGAIN;
    *state = KEY_FREE;
    return STATUS_OK;
}

static bool revoke_buffers(struct link *link)
{
    struct shm_link *shm = shm_of(link);
    struct pollfd end = {.fd = link->fd};
    bool copying = false;

    for (uint32_t i = 0; i < shm->workers; i++)
        if (shm->signals[i])
            copying |= atomic_fetch_or(&shm->signals[i]->claim, CLAIM_REVOKED) & CLAIM_COPYING;
    if (!shm->revoked)
        shutdown(link->fd, SHUT_WR);
    shm->revoked = true;
    /* A daemon that died in mid-copy never clears its claim, but its socket closes. */
    return !copying || (poll(&end, 1, 0) > 0 && (end.revents & POLLHUP));
}

static void close_link(struct link *link, bool forked)
{
    struct shm_link *shm = shm_of(link);

    /* A child's copy of the descriptor would keep the session open. */
    if (!forked)
        shutdown(link->fd, SHUT_RDWR);
    close(link->fd);
    if (shm->passed_fd >= 0)
        close(shm->passed_fd);
    region_unmap(&shm->rings);
    free(shm);
}

static const struct link_ops shm_ops = {
    .transport = TRANSPORT_SHM,
    .send_control = send_control,
    .receive_control = receive_control,
    .start = start,
    .open_lane = open_lane,
    .send_nudge = send_nudge,
    .flush = flush,
    .receive = receive,
    .share = share,
    .unshare = unshare_buffer,
    .revoke = revoke_buffers,
    .close = close_link,
};

static enum status connect_socket(int fd, const char *path, const struct dial *dial,
                                  struct error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    while (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
        if (errno == EACCES || errno == EPERM)
            return FAIL(err, STATUS_DENIED,
                        "cannot connect to %s: %m; join the socket's group (sudo usermod -aG kvd "
                        "$USER, then log in again)",
                        ESCAPED(path));
        if (errno != EAGAIN || clock_now_ns() >= dial->deadline_ns)
            return FAIL(err, STATUS_UNAVAILABLE, "cannot connect to %s: %m; %s", ESCAPED(path),
                        dial_remedy(dial, "start kvd, or name its address with -s or $KVD_SERVER"));
        /* Its queue of clients is full, and nothing can be polled for that. */
        poll(NULL, 0, BUSY_RETRY_MS);
    }
    return STATUS_OK;
}

enum status shm_dial(const char *path, const struct dial *dial, struct link **link,
                     struct error *err)
{
    struct shm_link *shm = calloc(1, sizeof *shm);
    if (!shm)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a link");

    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    enum status status = fd < 0
                             ? FAIL(err, STATUS_SYSTEM, "cannot make a socket: %m; raise ulimit -n")
                             : connect_socket(fd, path, dial, err);
    if (status != STATUS_OK) {
        if (fd >= 0)
            close(fd);
        free(shm);
        return status;
    }
    shm->link = (struct link){.ops = &shm_ops, .fd = fd, .reply_bytes = WIRE_MAX_REPLY_RING};
    shm->passed_fd = -1;
    text_escape(shm->link.address, sizeof shm->link.address, path, strlen(path));
    *link = &shm->link;
    return STATUS_OK;
}

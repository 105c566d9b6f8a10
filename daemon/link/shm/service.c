#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/link/listener.h"
#include "daemon/link/shm/service.h"
#include "daemon/link/shm/session.h"
#include "proto/base/text.h"
#include "proto/link/shm.h"

enum { LOCK_TRIES = 8 };

struct shm_service {
    struct server *server;
    struct listener listener;
    struct sockaddr_un address;
    char lock_path[sizeof((struct sockaddr_un){0}).sun_path + sizeof ".lock"];
    int lock_fd;
    bool bound;
};

static void accepted(struct listener *listener, int fd, const char *peer)
{
    (void)peer;
    shm_session_start(CONTAINER_OF(listener, struct shm_service, listener)->server, fd);
}

static void refuse(struct listener *listener, int fd, const struct error *why)
{
    struct server *server = CONTAINER_OF(listener, struct shm_service, listener)->server;
    struct control refusal = {.type = CONTROL_REFUSAL, .refusal = *why};
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct error ignored;

    counter_add_shared(&server->counters.sessions_refused, 1);
    shm_send(fd, control_encode(buffer, &refusal), -1, &ignored);
}

/* Whoever holds this lock owns the socket's path, so two that start at once cannot both take it. */
static enum status lock_path(struct shm_service *service, struct error *err)
{
    for (int i = 0; i < LOCK_TRIES; i++) {
        struct stat held;
        struct stat named;
        int fd = open(service->lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (fd < 0)
            return FAIL(err, STATUS_SYSTEM,
                        "cannot create a file beside it: %m; make its directory, or set `socket` "
                        "to a path that this user may write, or to none");
        if (flock(fd, LOCK_EX | LOCK_NB) != 0) {
            close(fd);
            break;
        }
        /* A kvd that was stopping may have removed the file that we opened. */
        if (fstat(fd, &held) == 0 && stat(service->lock_path, &named) == 0 &&
            held.st_ino == named.st_ino) {
            service->lock_fd = fd;
            return STATUS_OK;
        }
        close(fd);
    }
    return FAIL(
        err, STATUS_EXISTS,
        "another kvd is already serving it; stop that one, or set `socket` to another path");
}

static enum status clear_path(const struct sockaddr_un *address, struct error *err)
{
    struct stat info;

    if (lstat(address->sun_path, &info) != 0)
        return STATUS_OK;
    if (!S_ISSOCK(info.st_mode))
        return FAIL(
            err, STATUS_EXISTS,
            "a file that is not a socket is there; move it, or set `socket` to another path");
    if (address_is_listening(address->sun_path))
        return FAIL(err, STATUS_EXISTS,
                    "another program is already serving it; stop that one, or set `socket` to "
                    "another path");
    if (unlink(address->sun_path) != 0)
        return FAIL(err, STATUS_SYSTEM,
                    "cannot remove the stale socket: %m; remove it as its owner");
    return STATUS_OK;
}

static enum status listen_on_path(struct shm_service *service, const struct settings *settings,
                                  struct error *err)
{
    const char *path = service->address.sun_path;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    service->bound =
        fd >= 0 && bind(fd, (struct sockaddr *)&service->address, sizeof service->address) == 0;
    /* Nobody can connect before listen(), so the mode is in force from the first client. */
    if (service->bound && chown(path, (uid_t)-1, settings->socket_gid) == 0 &&
        chmod(path, settings->socket_mode) == 0 && listen(fd, SOMAXCONN) == 0)
        return listener_start(&service->listener, &service->server->control, fd, err);
    error_set(err, STATUS_SYSTEM, "cannot listen: %m; check `socket` and `socket_group`");
    if (fd >= 0)
        close(fd);
    return STATUS_SYSTEM;
}

static enum status close_service(void *state, struct error *err)
{
    struct shm_service *service = state;

    (void)err;
    if (service->bound)
        unlink(service->address.sun_path);
    if (service->lock_fd >= 0) {
        unlink(service->lock_path);
        close(service->lock_fd);
    }
    free(service);
    return STATUS_OK;
}

static enum status open_service(struct service_host *host, void **state, struct error *err)
{
    const char *path = host->settings->socket;

    if (!settings_have_socket(host->settings))
        return STATUS_OK;
    struct shm_service *service = calloc(1, sizeof *service);
    if (!service)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the socket");

    service->server = host->server;
    service->listener.accepted = accepted;
    service->listener.refuse = refuse;
    service->address.sun_family = AF_UNIX;
    service->lock_fd = -1;
    snprintf(service->address.sun_path, sizeof service->address.sun_path, "%s", path);
    snprintf(service->lock_path, sizeof service->lock_path, "%s.lock", path);

    enum status status = lock_path(service, err);
    if (status == STATUS_OK)
        status = clear_path(&service->address, err);
    if (status == STATUS_OK)
        status = listen_on_path(service, host->settings, err);
    if (status != STATUS_OK) {
        error_prefix(err, "socket %s", ESCAPED(path));
        close_service(service, err);
        return status;
    }
    log_info("listening on %s (shared memory)", ESCAPED(path));
    *state = service;
    return STATUS_OK;
}

static void stop_listener(void *listener)
{
    listener_stop(listener);
}

static void stop_service(void *state)
{
    struct shm_service *service = state;

    loop_call(&service->server->control, stop_listener, &service->listener);
}

const struct service shm_service = {
    .open = open_service, .stop = stop_service, .close = close_service};

#include "daemon/link/listener.h"

#include <errno.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/process.h"
#include "proto/base/clock.h"
#include "proto/link/stream.h"

enum { ACCEPTS_A_TURN = 16, PAUSE_MS = 100, LINGER_MS = 1000 };

enum status listener_bind(const struct sockaddr_storage *address, int *fd, struct error *err)
{
    char name[ENDPOINT_TEXT_SIZE];
    int on = 1;

    *fd = socket(address->ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd >= 0 && setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        (address->ss_family != AF_INET6 ||
         setsockopt(*fd, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on) == 0) &&
        bind(*fd, (const struct sockaddr *)address, sockaddr_size(address)) == 0 &&
        listen(*fd, SOMAXCONN) == 0)
        return STATUS_OK;

    int code = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    bool no_such_address = code == EADDRNOTAVAIL || code == EAFNOSUPPORT;
    return FAIL(err, no_such_address ? STATUS_UNSUPPORTED : STATUS_SYSTEM,
                "cannot listen on %s: %s; %s", sockaddr_format(name, address), strerror(code),
                no_such_address      ? "use an address that `ip address` shows"
                : code == EADDRINUSE ? "stop what `ss -ltnp` shows there, or use another port"
                                     : "use a port above 1023");
}

static void resume(struct timer *timer)
{
    struct listener *listener = CONTAINER_OF(timer, struct listener, pause);
    struct error err;

    if (loop_watch(listener->loop, &listener->watch, EPOLLIN, &err) != STATUS_OK)
        loop_set_timer(listener->loop, timer, clock_now_ns() + PAUSE_MS * NS_PER_MS);
}

static void close_refused(struct timer *timer)
{
    struct listener *listener = CONTAINER_OF(timer, struct listener, linger);

    while (listener->refused_count > 0)
        close(listener->refused[--listener->refused_count]);
}

static void turn_away(struct listener *listener, int fd, const char *peer)
{
    struct error why;

    process_out_of_descriptors(&why);
    log_warning("refused a client from %s: %s", peer, why.text);
    listener->refuse(listener, fd, &why);
    shutdown(fd, SHUT_WR);
    if (listener->refused_count == LISTENER_MOST_REFUSED) {
        close(listener->refused[0]);
        memmove(listener->refused, listener->refused + 1, --listener->refused_count * sizeof fd);
    }
    listener->refused[listener->refused_count++] = fd;
    loop_set_timer(listener->loop, &listener->linger, clock_now_ns() + LINGER_MS * NS_PER_MS);
}

static void accept_clients(struct watch *watch, uint32_t events)
{
    struct listener *listener = CONTAINER_OF(watch, struct listener, watch);

    (void)events;
    for (int i = 0; i < ACCEPTS_A_TURN; i++) {
        struct sockaddr_storage address = {0};
        socklen_t size = sizeof address;
        char peer[ENDPOINT_TEXT_SIZE] = "this host";
        int fd =
            accept4(watch->fd, (struct sockaddr *)&address, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);

        if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) {
            log_warning("cannot accept a client: %m; " PROCESS_DESCRIPTOR_REMEDY);
            loop_unwatch(listener->loop, watch);
            loop_set_timer(listener->loop, &listener->pause, clock_now_ns() + PAUSE_MS * NS_PER_MS);
        }
        if (fd < 0)
            return;
        if (address.ss_family != AF_UNIX) {
            stream_tune_socket(fd);
            sockaddr_format(peer, &address);
        }
        if (process_may_keep_connection(fd))
            listener->accepted(listener, fd, peer);
        else
            turn_away(listener, fd, peer);
    }
}

enum status listener_start(struct listener *listener, struct loop *loop, int fd, struct error *err)
{
    listener->watch = (struct watch){.ready = accept_clients, .fd = fd};
    listener->pause = (struct timer){.fire = resume};
    listener->linger = (struct timer){.fire = close_refused};
    listener->refused_count = 0;
    enum status status = loop_watch(loop, &listener->watch, EPOLLIN, err);
    listener->loop = status == STATUS_OK ? loop : NULL;
    if (status != STATUS_OK)
        close(fd);
    return status;
}

void listener_stop(struct listener *listener)
{
    if (!listener->loop)
        return;
    loop_unwatch(listener->loop, &listener->watch);
    loop_cancel_timer(&listener->pause);
    loop_cancel_timer(&listener->linger);
    close_refused(&listener->linger);
    close(listener->watch.fd);
    listener->loop = NULL;
}

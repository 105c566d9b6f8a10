#include "client/lib/link/tcp/socket_private.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "client/lib/link/wait.h"

static enum status connect_socket(int fd, const struct sockaddr_storage *address,
                                  const struct dial *dial, struct error *err)
{
    int code =
        connect(fd, (const struct sockaddr *)address, sockaddr_size(address)) == 0 ? 0 : errno;

    if (code == EINPROGRESS) {
        enum status status = dial_wait(dial, fd, POLLOUT, err);
        if (status != STATUS_OK)
            return status;
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof code});
    }
    if (code != 0)
        return FAIL(err, STATUS_UNAVAILABLE, "%s; %s", strerror(code),
                    dial_remedy(dial, "check that kvd runs there, and its listen setting"));
    stream_tune_socket(fd);
    return STATUS_OK;
}

enum status tcp_socket_connect(const struct resolved *resolved, const struct dial *dial, int *fd,
                               struct error *err)
{
    enum status status = STATUS_UNAVAILABLE;

    for (uint32_t i = 0; i < resolved->count && status != STATUS_OK; i++) {
        const struct sockaddr_storage *address = &resolved->addresses[i];
        struct dial part = dial_part(dial, resolved->count - i);

        *fd = socket(address->ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        status = *fd < 0 ? FAIL(err, STATUS_SYSTEM, "cannot make a socket: %m; raise ulimit -n")
                         : connect_socket(*fd, address, &part, err);
        if (status != STATUS_OK && *fd >= 0)
            close(*fd);
    }
    return status;
}

enum status tcp_socket_start_tls(struct stream *stream, const struct dial *dial, struct error *err)
{
    enum status status = tls_open_client(stream->fd, &stream->tls, err);

    while (status == STATUS_OK && (status = tls_shake_hands(stream->tls, err)) == STATUS_AGAIN) {
        if (dial_wait(dial, stream->fd, tls_unsent(stream->tls) > 0 ? POLLOUT : POLLIN, err))
            return err->status;
        status = STATUS_OK;
    }
    if (status != STATUS_UNAVAILABLE && status != STATUS_PROTOCOL)
        return status;
    return FAIL(err, status,
                "%s; check that this kvd has an auth.secret_file, and is new enough for TLS",
                err->text);
}

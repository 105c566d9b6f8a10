#include "proto/link/shm.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

/* Room for exactly one descriptor, so that the kernel closes any more. */
union passed {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

void shm_place_rings(uint8_t *mapping, uint32_t worker, struct rings *rings)
{
    uint8_t *start = mapping + (size_t)worker * SHM_LANE_SIZE;

    rings->signals = (struct lane_signals *)(void *)start;
    rings->requests.base = start + SHM_SIGNALS_SIZE;
    rings->replies.base = rings->requests.base + ring_bytes(&rings->requests);
}

void shm_encode_export(struct encoder *out, const struct gpu_export *exported)
{
    encode_bytes(out, exported->handle, sizeof exported->handle);
    encode_bytes(out, exported->device_uuid, sizeof exported->device_uuid);
    encode_u64(out, exported->offset);
}

void shm_decode_export(struct decoder *in, struct gpu_export *exported)
{
    decode_bytes(in, exported->handle, sizeof exported->handle);
    decode_bytes(in, exported->device_uuid, sizeof exported->device_uuid);
    exported->offset = decode_u64(in);
}

static enum status socket_failed(struct error *err)
{
    if (errno == EAGAIN || errno == EINTR)
        return STATUS_AGAIN;
    return FAIL(err, STATUS_UNAVAILABLE, "the connection was lost: %m");
}

enum status shm_send(int socket, struct bytes message, int fd, struct error *err)
{
    struct iovec part = {(void *)message.data, message.size};
    struct msghdr header = {.msg_iov = &part, .msg_iovlen = 1};
    union passed passed = {.space = {0}};

    if (fd >= 0) {
        passed.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(passed.space + CMSG_LEN(0), &fd, sizeof fd);
        header.msg_control = &passed;
        header.msg_controllen = sizeof passed;
    }
    return sendmsg(socket, &header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? socket_failed(err)
                                                                     : STATUS_OK;
}

enum status shm_receive(int socket, uint8_t buffer[WIRE_MAX_CONTROL], struct bytes *message,
                        int *fd, struct error *err)
{
    struct iovec part = {buffer, WIRE_MAX_CONTROL};
    union passed passed = {.space = {0}};
    struct msghdr header = {.msg_iov = &part,
                            .msg_iovlen = 1,
                            .msg_control = &passed,
                            .msg_controllen = CMSG_LEN(sizeof *fd)};
    ssize_t size = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

    /* A peer that closed with messages unread causes this once, ahead of those that it sent. */
    if (size < 0 && errno == ECONNRESET)
        size = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *fd = -1;
    if (size < 0)
        return socket_failed(err);
    if (header.msg_controllen >= CMSG_LEN(sizeof *fd) && passed.header.cmsg_type == SCM_RIGHTS)
        memcpy(fd, passed.space + CMSG_LEN(0), sizeof *fd);
    else if (header.msg_flags & MSG_CTRUNC)
        *fd = SHM_FD_LOST;
    if (size == 0) {
        if (*fd >= 0)
            close(*fd);
        return FAIL(err, STATUS_UNAVAILABLE, "the peer closed the connection");
    }
    *message = bytes_of(buffer, (size_t)size);
    return STATUS_OK;
}

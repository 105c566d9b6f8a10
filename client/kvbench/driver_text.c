/* A pipelining client of another server's text protocol: one command for each operation. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/kvbench/dialect.h"
#include "client/kvbench/driver.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"
#include "proto/link/address.h"

enum { READ_SIZE = 64 << 10, SPIN_NS = 50000 };

/* The bytes from start to end are still to be sent, or parsed. */
struct spool {
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity;
};

struct text_client {
    const struct dialect *dialect;
    int fd;
    bool meta;
    struct spool out;
    struct spool in;
    kvd_op *oldest; /* replies come in order; ops are chained through `internal` */
    kvd_op *newest;
    uint64_t timeout_ns;
    uint64_t progress_ns;
    uint64_t bytes_sent;
    uint64_t bytes_received;
    uint64_t sends;
    struct error refusal; /* of the last command that was refused */
    struct error broken;  /* once set, every operation fails with it */
};

static bool spool_reserve(struct text_client *m, struct spool *spool, size_t size)
{
    if (spool->start == spool->end)
        spool->start = spool->end = 0;
    if (spool->capacity - spool->end >= size)
        return true;
    if (spool->start > 0) {
        memmove(spool->data, spool->data + spool->start, spool->end - spool->start);
        spool->end -= spool->start;
        spool->start = 0;
    }
    size_t capacity = 2 * (spool->end + size);
    if (capacity <= spool->capacity)
        return true;
    uint8_t *data = realloc(spool->data, capacity);
    if (!data) {
        error_set(&m->broken, STATUS_NO_MEMORY, "out of memory; lower --depth or --value-size");
        return false;
    }
    spool->data = data;
    spool->capacity = capacity;
    return true;
}

/* Returns a connected socket, or -1 with errno set. */
static int dial(const struct sockaddr_storage *address, uint64_t timeout_ms)
{
    struct timeval timeout = {(time_t)(timeout_ms / 1000), (suseconds_t)(timeout_ms % 1000 * 1000)};
    int fd = socket(address->ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return -1;
    if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0 &&
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0 &&
        connect(fd, (const struct sockaddr *)address, sockaddr_size(address)) == 0)
        return fd;
    int cause = errno == EINPROGRESS ? ETIMEDOUT : errno;
    close(fd);
    errno = cause;
    return -1;
}

static enum status text_connect(const struct options *options, void **handle, struct error *err)
{
    const struct dialect *dialect = dialect_of(options->address);
    const char *host = strstr(options->address, "://") + strlen("://");
    struct endpoint endpoint;
    struct resolved resolved;
    int fd = -1;

    if (endpoint_parse(host, dialect->port, &endpoint, err) != STATUS_OK ||
        endpoint_resolve(&endpoint, &resolved, err) != STATUS_OK)
        return err->status;
    for (uint32_t i = 0; i < resolved.count && fd < 0; i++)
        fd = dial(&resolved.addresses[i], options->timeout_ms);
    if (fd < 0)
        return FAIL(err, STATUS_UNAVAILABLE,
                    "cannot connect to %s: %m; check that a server listens there",
                    ESCAPED(options->address));

    struct text_client *m = calloc(1, sizeof *m);
    if (!m) {
        close(fd);
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    }
    m->dialect = dialect;
    m->fd = fd;
    m->meta = options->meta;
    m->timeout_ns = options->timeout_ms * NS_PER_MS;
    *handle = m;
    return STATUS_OK;
}

static void text_close(void *handle)
{
    struct text_client *m = handle;

    close(m->fd);
    free(m->out.data);
    free(m->in.data);
    free(m);
}

static const char *text_transport(void *handle)
{
    const struct text_client *m = handle;

    return m->dialect->name;
}

static void text_submit(void *handle, kvd_op *const *ops, size_t count)
{
    struct text_client *m = handle;

    if (!m->oldest)
        m->progress_ns = clock_now_ns();
    for (size_t i = 0; i < count; i++) {
        kvd_op *op = ops[i];
        size_t size = DIALECT_MAX_LINE + (op->type == KVD_PUT ? op->size : 0);

        op->status = m->dialect->key_fits(op) ? KVD_PENDING : KVD_INVALID;
        if (op->status == KVD_PENDING && !m->broken.status && spool_reserve(m, &m->out, size)) {
            uint8_t *end = m->dialect->write_command(m->out.data + m->out.end, op, m->meta);
            m->out.end = (size_t)(end - m->out.data);
        }
        op->internal = NULL;
        if (m->oldest)
            m->newest->internal = op;
        else
            m->oldest = op;
        m->newest = op;
    }
}

/* Returns the number of bytes that a send or receive moved. */
static size_t moved(struct text_client *m, ssize_t result)
{
    if (result > 0) {
        m->progress_ns = clock_now_ns();
        return (size_t)result;
    }
    if (result == 0)
        error_set(&m->broken, STATUS_UNAVAILABLE, "the server closed the connection; see its log");
    else if (errno != EAGAIN && errno != EINTR)
        error_set(&m->broken, STATUS_UNAVAILABLE, "the connection broke: %m; see the server's log");
    return 0;
}

static void text_flush(void *handle)
{
    struct text_client *m = handle;
    struct spool *out = &m->out;

    if (out->start == out->end || m->broken.status)
        return;
    size_t size = moved(
        m, send(m->fd, out->data + out->start, out->end - out->start, MSG_DONTWAIT | MSG_NOSIGNAL));
    out->start += size;
    m->bytes_sent += size;
    m->sends += size > 0;
}

static void receive(struct text_client *m)
{
    struct spool *in = &m->in;

    if (!spool_reserve(m, in, READ_SIZE))
        return;
    size_t size = moved(m, recv(m->fd, in->data + in->end, in->capacity - in->end, MSG_DONTWAIT));
    in->end += size;
    m->bytes_received += size;
}

static bool complete(struct text_client *m, kvd_op *op)
{
    struct spool *in = &m->in;
    size_t used = 0;

    if (op->status != KVD_PENDING)
        return true;
    if (!m->broken.status) {
        if (in->start == in->end)
            return false;
        struct bytes input = bytes_of(in->data + in->start, in->end - in->start);
        enum status status = m->dialect->read_reply(input, op, &used, &m->refusal);
        if (status == STATUS_AGAIN)
            return false;
        if (status == STATUS_OK) {
            in->start += used;
            return true;
        }
        m->broken = m->refusal;
    }
    op->status = m->broken.status;
    return true;
}

static size_t take_replies(struct text_client *m, kvd_op **done, size_t capacity)
{
    size_t count = 0;

    while (count < capacity && m->oldest && complete(m, m->oldest)) {
        done[count++] = m->oldest;
        m->oldest = m->oldest->internal;
    }
    return count;
}

static size_t text_poll(void *handle, kvd_op **done, size_t capacity, bool wait)
{
    struct text_client *m = handle;

    for (;;) {
        text_flush(m);
        size_t count = take_replies(m, done, capacity);
        if (count > 0 || !m->oldest)
            return count;
        receive(m);
        count = take_replies(m, done, capacity);
        if (count > 0)
            return count;

        uint64_t now_ns = clock_now_ns();
        uint64_t deadline_ns = m->progress_ns + m->timeout_ns;
        if (now_ns >= deadline_ns) {
            error_set(&m->broken, STATUS_TIMEOUT,
                      "the server fell silent; check that it runs, or raise --timeout");
        } else if (!wait) {
            return 0;
        } else if (now_ns - m->progress_ns > SPIN_NS) {
            short events = m->out.start < m->out.end ? POLLIN | POLLOUT : POLLIN;
            poll(&(struct pollfd){m->fd, events, 0}, 1, clock_wait_ms(now_ns, deadline_ns));
        }
    }
}

static int text_arm(void *handle)
{
    const struct text_client *m = handle;

    return m->broken.status || m->out.start < m->out.end ? -1 : m->fd;
}

static const char *text_op_error(void *handle, const kvd_op *op)
{
    const struct text_client *m = handle;

    if (op->status == KVD_INVALID)
        return m->dialect->key_rule;
    return op->status == (int)m->broken.status ? m->broken.text : m->refusal.text;
}

static void text_stats(void *handle, kvd_counter_fn *visit, void *context)
{
    const struct text_client *m = handle;

    visit(context, "frames_sent", KVD_COUNTER_TOTAL, m->sends);
    visit(context, "bytes_sent", KVD_COUNTER_TOTAL, m->bytes_sent);
    visit(context, "bytes_received", KVD_COUNTER_TOTAL, m->bytes_received);
}

const struct driver text_driver = {
    .connect = text_connect,
    .close = text_close,
    .transport = text_transport,
    .submit = text_submit,
    .flush = text_flush,
    .poll = text_poll,
    .arm = text_arm,
    .op_error = text_op_error,
    .stats = text_stats,
};

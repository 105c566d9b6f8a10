#include "proto/link/tls.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>

#define CIPHERS "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
#define GROUPS "X25519:P-256" /* the finite fields would cost a handshake up to 100 ms */
#define EXPORTER_LABEL "EXPORTER-Channel-Binding" /* RFC 9266 */

enum {
    RECORD_SIZE = SSL3_RT_MAX_PLAIN_LENGTH,
    RECORDS_A_SEND = 8,
    OUTPUT_SIZE = RECORDS_A_SEND * (RECORD_SIZE + 64) + 1024,
    INPUT_SIZE = 64 << 10,
    RECORDS_A_KEY = 1 << 23, /* AES-GCM is safe for about 2^24.5: RFC 8446, section 5.5 */
};

/*
 * These bound the work that a peer can cause. They count its bytes on the socket and its handshake
 * messages, and not its data, since a record may hold only padding or a change of keys.
 */
enum {
    BYTES_BEFORE_PROOF = 16 << 10,
    SERVERS_RECEIVES_A_TURN = 8,
    CLIENTS_RECEIVES_A_TURN = 1024, /* more than a socket holds, so it gets a server's last words */
    FREE_MESSAGES = 8, /* the handshake messages that a peer may send after the handshake */
    LEAST_READS_A_KEY = 1 << 20 /* it may send one more for each this many reads of its data */
};

/* OpenSSL reads the socket through us, and writes to `output`, so that records share a send. */
struct tls {
    SSL *ssl;
    int fd;
    uint32_t records; /* that our key has sealed */
    bool has_shaken_hands;
    bool is_greedy; /* the peer has gone past a bound */
    bool closed;    /* it has closed its socket, or sent a close_notify */
    uint64_t bytes_left;
    uint32_t receives; /* since the socket last counted as empty */
    uint32_t receives_a_turn;
    uint64_t reads;
    uint64_t key_changes; /* of the peer's */

    /* Of one call into OpenSSL. */
    bool drained;
    bool would_block;
    int socket_error;

    size_t start;
    size_t end;
    uint8_t output[OUTPUT_SIZE];
};

static pthread_once_t prepared = PTHREAD_ONCE_INIT;
static BIO_METHOD *method;
static _Atomic(SSL_CTX *) client_context;

static int take_input(BIO *bio, char *to, int room)
{
    struct tls *tls = BIO_get_data(bio);

    BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
    tls->is_greedy |= tls->bytes_left == 0;
    if (tls->is_greedy)
        return -1;
    if (!tls->drained) {
        ssize_t got = recv(tls->fd, to, MIN((size_t)room, tls->bytes_left), MSG_DONTWAIT);

        tls->bytes_left -= (size_t)MAX(got, 0);
        tls->drained = got < room || ++tls->receives == tls->receives_a_turn;
        tls->receives = tls->drained ? 0 : tls->receives;
        tls->closed = got == 0;
        tls->socket_error = got < 0 && errno != EAGAIN && errno != EINTR ? errno : 0;
        if (got >= 0 || tls->socket_error)
            return (int)got;
    }
    tls->would_block = true;
    BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
    return -1;
}

static int keep_output(BIO *bio, const char *from, int size)
{
    struct tls *tls = BIO_get_data(bio);

    if ((size_t)size > sizeof tls->output - tls->end)
        return -1;
    memcpy(tls->output + tls->end, from, (size_t)size);
    tls->end += (size_t)size;
    return size;
}

static long control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio;
    (void)number;
    (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static void watch_messages(int is_ours, int version, int type, const void *message, size_t size,
                           SSL *ssl, void *context)
{
    struct tls *tls = context;

    (void)version;
    if (is_ours)
        return;
    /* An alert is its level and then its kind. kvd sends no close_notify, but other clients do. */
    if (type == SSL3_RT_ALERT && size == 2 && ((const uint8_t *)message)[1] == SSL_AD_CLOSE_NOTIFY)
        tls->closed = true;
    /*
     * OpenSSL would take any number of KeyUpdates in one read, and keep the thread busy with them.
     * Marking the connection as shut down makes it return.
     */
    if (type == SSL3_RT_HANDSHAKE && tls->has_shaken_hands &&
        ++tls->key_changes > FREE_MESSAGES + tls->reads / LEAST_READS_A_KEY) {
        tls->is_greedy = true;
        SSL_set_shutdown(ssl, SSL_RECEIVED_SHUTDOWN);
    }
}

static void prepare(void)
{
    /* A thread may still be dialling when the program exits. */
    if (!OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL) ||
        !(method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "kvd")))
        return;
    BIO_meth_set_read(method, take_input);
    BIO_meth_set_write(method, keep_output);
    BIO_meth_set_ctrl(method, control);
}

enum status tls_failure(enum status status, const char *what, struct error *err)
{
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());

    ERR_clear_error();
    return FAIL(err, status, "%s: %s", what, reason ? reason : "OpenSSL gives no reason");
}

enum status tls_open_context(bool is_server, SSL_CTX **context, struct error *err)
{
    pthread_once(&prepared, prepare);
    *context = SSL_CTX_new(is_server ? TLS_server_method() : TLS_client_method());
    if (method && *context && SSL_CTX_set_min_proto_version(*context, TLS1_3_VERSION) &&
        SSL_CTX_set1_groups_list(*context, GROUPS) && SSL_CTX_set_ciphersuites(*context, CIPHERS) &&
        SSL_CTX_set_num_tickets(*context, 0)) {
        SSL_CTX_set_read_ahead(*context, 1);
        SSL_CTX_set_default_read_buffer_len(*context, INPUT_SIZE);
        return STATUS_OK;
    }
    SSL_CTX_free(*context);
    *context = NULL;
    return tls_failure(STATUS_SYSTEM, "cannot prepare TLS 1.3", err);
}

static enum status open_with(SSL_CTX *context, int fd, bool is_server, struct tls **result,
                             struct error *err)
{
    struct tls *tls = malloc(sizeof *tls);
    SSL *ssl = tls ? SSL_new(context) : NULL;
    BIO *bio = ssl ? BIO_new(method) : NULL;

    if (!bio) {
        SSL_free(ssl);
        free(tls);
        ERR_clear_error();
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for TLS");
    }
    memset(tls, 0, offsetof(struct tls, output));
    tls->ssl = ssl;
    tls->fd = fd;
    tls->bytes_left = is_server ? BYTES_BEFORE_PROOF : UINT64_MAX;
    tls->receives_a_turn = is_server ? SERVERS_RECEIVES_A_TURN : CLIENTS_RECEIVES_A_TURN;
    BIO_set_data(bio, tls);
    SSL_set_bio(ssl, bio, bio);
    SSL_set_msg_callback(ssl, watch_messages);
    SSL_set_msg_callback_arg(ssl, tls);
    (is_server ? SSL_set_accept_state : SSL_set_connect_state)(ssl);
    *result = tls;
    return STATUS_OK;
}

enum status tls_open_client(int fd, struct tls **tls, struct error *err)
{
    SSL_CTX *none = NULL;
    SSL_CTX *made = NULL;

    if (!client_context && tls_open_context(false, &made, err) != STATUS_OK)
        return err->status;
    if (made && !atomic_compare_exchange_strong(&client_context, &none, made))
        SSL_CTX_free(made);
    return open_with(client_context, fd, false, tls, err);
}

enum status tls_open_server(SSL_CTX *context, int fd, struct tls **tls, struct error *err)
{
    return open_with(context, fd, true, tls, err);
}

void tls_close(struct tls *tls)
{
    if (tls)
        SSL_free(tls->ssl);
    free(tls);
}

void tls_trust(struct tls *tls)
{
    tls->bytes_left = UINT64_MAX;
}

static void begin_call(struct tls *tls, bool drained)
{
    tls->drained = drained;
    tls->would_block = false;
}

static enum status lost(int code, struct error *err)
{
    ERR_clear_error();
    errno = code;
    return code ? FAIL(err, STATUS_UNAVAILABLE, "the connection was lost: %m")
                : FAIL(err, STATUS_UNAVAILABLE, "the peer closed the connection");
}

/* Why a call into OpenSSL has not succeeded. */
static enum status judge(const struct tls *tls, const char *what, struct error *err)
{
    if (tls->is_greedy) {
        ERR_clear_error();
        return FAIL(err, STATUS_PROTOCOL,
                    "the peer sends far more TLS messages than it has need to");
    }
    if (tls->would_block)
        return STATUS_AGAIN;
    if (tls->closed || tls->socket_error)
        return lost(tls->socket_error, err);
    return tls_failure(STATUS_PROTOCOL, what, err);
}

enum status tls_send(struct tls *tls, struct error *err)
{
    if (tls->start < tls->end) {
        ssize_t sent = send(tls->fd, tls->output + tls->start, tls->end - tls->start,
                            MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0 && errno != EAGAIN && errno != EINTR)
            return lost(errno, err);
        tls->start += (size_t)MAX(sent, 0);
    }
    if (tls->start < tls->end)
        return STATUS_AGAIN;
    tls->start = tls->end = 0;
    return STATUS_OK;
}

size_t tls_unsent(const struct tls *tls)
{
    return tls->end - tls->start;
}

enum status tls_shake_hands(struct tls *tls, struct error *err)
{
    struct error ignored;

    begin_call(tls, false);
    enum status status =
        SSL_do_handshake(tls->ssl) == 1 ? STATUS_OK : judge(tls, "the TLS handshake failed", err);
    tls->has_shaken_hands = status == STATUS_OK;
    /* After a failure, what waits is the alert that tells the peer. */
    bool failed = status != STATUS_OK && status != STATUS_AGAIN;
    enum status sent = tls_send(tls, failed ? &ignored : err);
    return failed || sent == STATUS_OK ? status : sent;
}

enum status tls_bind(struct tls *tls, struct transcript *transcript, struct error *err)
{
    transcript->is_bound = true;
    if (SSL_export_keying_material(tls->ssl, transcript->binding, sizeof transcript->binding,
                                   EXPORTER_LABEL, strlen(EXPORTER_LABEL), NULL, 0, 0) != 1)
        return tls_failure(STATUS_SYSTEM, "cannot bind to the TLS channel", err);
    return STATUS_OK;
}

/* A place in a list of parts. */
struct walk {
    const struct iovec *part;
    const struct iovec *end;
    size_t offset;
};

static struct iovec rest_of_part(const struct walk *walk, size_t most)
{
    return (struct iovec){(uint8_t *)walk->part->iov_base + walk->offset,
                          MIN(walk->part->iov_len - walk->offset, most)};
}

static void advance(struct walk *walk, size_t size)
{
    walk->offset += size;
    if (walk->offset == walk->part->iov_len)
        *walk = (struct walk){walk->part + 1, walk->end, 0};
}

/* Short parts are joined in `spare`, since each record has a fixed cost. */
static struct bytes next_record(struct walk *walk, uint8_t spare[RECORD_SIZE])
{
    size_t size = 0;

    while (size < RECORD_SIZE && walk->part < walk->end) {
        struct iovec rest = rest_of_part(walk, RECORD_SIZE - size);

        advance(walk, rest.iov_len);
        if (size == 0 && (rest.iov_len == RECORD_SIZE || walk->part == walk->end))
            return bytes_of(rest.iov_base, rest.iov_len);
        memcpy(spare + size, rest.iov_base, rest.iov_len);
        size += rest.iov_len;
    }
    return bytes_of(spare, size);
}

enum status tls_seal(struct tls *tls, const struct iovec *parts, size_t count, size_t *taken,
                     struct error *err)
{
    struct walk walk = {parts, parts + count, 0};
    uint8_t spare[RECORD_SIZE];

    begin_call(tls, true);
    *taken = 0;
    for (int i = 0; i < RECORDS_A_SEND && walk.part < walk.end; i++) {
        struct bytes record = next_record(&walk, spare);
        size_t written;

        if ((++tls->records % RECORDS_A_KEY == 0 &&
             !SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) ||
            !SSL_write_ex(tls->ssl, record.data, record.size, &written))
            return tls_failure(STATUS_UNAVAILABLE, "cannot encrypt", err);
        *taken += written;
    }
    return STATUS_OK;
}

enum status tls_read(struct tls *tls, const struct iovec *parts, size_t count, bool *drained,
                     size_t *got, struct error *err)
{
    struct walk walk = {parts, parts + count, 0};
    enum status status = STATUS_AGAIN;
    struct error why;

    begin_call(tls, *drained);
    *got = 0;
    while (walk.part < walk.end && (!tls->drained || tls->closed || SSL_has_pending(tls->ssl))) {
        struct iovec rest = rest_of_part(&walk, SIZE_MAX);
        size_t size;

        if (!SSL_read_ex(tls->ssl, rest.iov_base, rest.iov_len, &size)) {
            status = judge(tls, "the TLS session was damaged on its way", &why);
            break;
        }
        tls->reads++;
        advance(&walk, size);
        *got += size;
    }
    *drained = tls->drained;
    /* The end of the connection shows again at the next call, after the peer's last words. */
    if (*got > 0 && status != STATUS_PROTOCOL)
        return STATUS_OK;
    if (status != STATUS_AGAIN)
        *err = why;
    return status;
}

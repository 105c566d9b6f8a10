/* What each end of the TCP link makes of the bytes that come just before a connection ends. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <netinet/in.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <unistd.h>

#include "client/lib/link/tcp/tcp.h"
#include "daemon/link/tcp/handshaker.h"
#include "proto/base/clock.h"
#include "proto/link/stream.h"

/* The value is more than a stream's buffer holds, and less than OpenSSL reads at once. */
enum { VALUE_SIZE = STREAM_INPUT_SIZE + 4000, PATIENCE_MS = 30000, MOST_STEPS = 100 };

static const uint8_t last_words[] = {CONTROL_FAREWELL, 0, 0, 0, 0};
static struct tls_handshaker handshaker;
static struct error err;

static bool wait_for(int fd, short events)
{
    return poll(&(struct pollfd){.fd = fd, .events = events}, 1, PATIENCE_MS) == 1;
}

struct server {
    int listener;
    bool uses_tls;
    enum status status;
    struct stream stream;
};

static void *accept_one(void *context)
{
    struct server *server = context;
    struct stream *stream = &server->stream;
    struct error why;

    stream->fd = accept(server->listener, NULL, NULL);
    if (!server->uses_tls)
        return NULL;
    server->status = tls_open_server(handshaker.context, stream->fd, &stream->tls, &why);
    if (server->status != STATUS_OK)
        return NULL;
    do
        server->status = tls_shake_hands(stream->tls, &why);
    while (server->status == STATUS_AGAIN && wait_for(stream->fd, POLLIN));
    return NULL;
}

static struct link *dial_server(struct server *server)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct dial dial = {.deadline_ns = clock_now_ns() + PATIENCE_MS * NS_PER_MS, .cancel_fd = -1};
    struct link *link;
    pthread_t thread;

    server->listener = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(server->listener, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(server->listener, 1), 0);
    getsockname(server->listener, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    struct endpoint endpoint = {"127.0.0.1", ntohs(address.sin_port)};

    assert_int_equal(pthread_create(&thread, NULL, accept_one, server), 0);
    assert_int_equal((server->uses_tls ? tcp_dial_tls : tcp_dial)(&endpoint, &dial, &link, &err),
                     STATUS_OK);
    pthread_join(thread, NULL);
    close(server->listener);
    assert_int_equal(server->status, STATUS_OK);
    return link;
}

static void send_value_and_leave(struct stream *stream, struct bytes value)
{
    uint8_t frame[FRAME_HEADER_SIZE];

    frame_write_header(frame,
                       &(struct frame_header){.seq = 1, .size = sizeof frame, .kind = FRAME_WHOLE});
    store_u32(frame + FRAME_AT_ATTACHED, (uint32_t)value.size);
    stream_put(stream, bytes_of(frame, sizeof frame));
    stream_put(stream, value);
    stream_put_message(stream, FRAME_CONTROL, bytes_of(last_words, sizeof last_words));
    for (enum status status; (status = stream_flush(stream, &err)) != STATUS_OK;)
        assert_true(status == STATUS_AGAIN && wait_for(stream->fd, POLLOUT));
    stream_close(stream);
}

static void check_farewell_behind_value(bool uses_tls)
{
    static uint8_t sent[VALUE_SIZE];
    static uint8_t got[VALUE_SIZE];
    struct server server = {.uses_tls = uses_tls};
    struct link *link = dial_server(&server);
    struct rings rings = {.requests = {.slots = 4, .frame_size = WIRE_MAX_FRAME},
                          .replies = {.slots = 4, .frame_size = WIRE_MAX_FRAME}};
    uint32_t done = 0;
    struct bytes message;

    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = (uint8_t)(i % 251);
    memset(got, 0, sizeof got);
    assert_int_equal(link->ops->open_lane(link, &(struct lane_grant){0}, &done, &rings, &err),
                     STATUS_OK);
    send_value_and_leave(&server.stream, bytes_of(sent, sizeof sent));
    assert_true(wait_for(link->fd, POLLRDHUP));

    /* A caller that has room for few results polls again before the lane has read the value. */
    for (int steps = 0; link->attached.read < VALUE_SIZE; steps++) {
        size_t at = link->attached.read;

        assert_true(steps < MOST_STEPS);
        assert_int_equal(link->ops->receive(link, true, &err), STATUS_OK);
        assert_int_equal(link->attached.size, VALUE_SIZE);
        link->attached.read +=
            (uint32_t)link->ops->read_attached(link, &(struct iovec){got + at, sizeof got - at}, 1);
    }
    assert_memory_equal(got, sent, sizeof sent);
    link->attached = (struct link_attached){0};

    link->ops->receive(link, true, &err);
    assert_int_equal(link->ops->receive_control(link, &message, &err), STATUS_OK);
    assert_true(bytes_equal(message, bytes_of(last_words, sizeof last_words)));
    assert_int_equal(link->ops->receive(link, true, &err), STATUS_UNAVAILABLE);
    link->ops->close(link, false);
}

static void a_farewell_behind_an_attached_value_is_found(void **state)
{
    (void)state;
    check_farewell_behind_value(false);
}

static void a_farewell_behind_an_attached_value_is_found_under_tls(void **state)
{
    (void)state;
    check_farewell_behind_value(true);
}

/* A client that uses OpenSSL in the ordinary way, and kvd's end of its connection. */
struct plain_client {
    int fds[2];
    SSL *ssl;
    struct tls *server;
};

static int connect_plain_client(void **state)
{
    static struct plain_client client;
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    enum status status = STATUS_AGAIN;

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, client.fds), 0);
    client.ssl = SSL_new(context);
    SSL_CTX_free(context);
    SSL_set_fd(client.ssl, client.fds[0]);
    assert_int_equal(tls_open_server(handshaker.context, client.fds[1], &client.server, &err),
                     STATUS_OK);
    for (int steps = 0; status == STATUS_AGAIN && steps < MOST_STEPS; steps++) {
        SSL_connect(client.ssl);
        status = tls_shake_hands(client.server, &err);
    }
    assert_int_equal(status, STATUS_OK);
    *state = &client;
    return 0;
}

static int close_plain_client(void **state)
{
    struct plain_client *client = *state;

    SSL_free(client->ssl);
    tls_close(client->server);
    close(client->fds[0]);
    close(client->fds[1]);
    return 0;
}

/* Reads a byte at a time, as in one turn of the server, and returns the status that ended that. */
static enum status expect_text(struct tls *tls, const char *text)
{
    bool drained = false;
    enum status status;
    size_t got;
    char byte;

    while ((status = tls_read(tls, &(struct iovec){&byte, 1}, 1, &drained, &got, &err)) ==
           STATUS_OK)
        assert_true(*text && byte == *text++);
    assert_string_equal(text, "");
    return status;
}

/* Nothing would wake the server for bytes that OpenSSL had taken from the socket and kept. */
static void what_follows_a_change_of_keys_comes_in_the_same_turn(void **state)
{
    struct plain_client *client = *state;

    assert_int_equal(SSL_write(client->ssl, "old", 3), 3);
    assert_int_equal(SSL_key_update(client->ssl, SSL_KEY_UPDATE_REQUESTED), 1);
    assert_int_equal(SSL_write(client->ssl, "new", 3), 3);
    assert_int_equal(SSL_write(client->ssl, "more", 4), 4);
    assert_int_equal(expect_text(client->server, "oldnewmore"), STATUS_AGAIN);
}

/* The client keeps its socket open, and waits for the server to close first. */
static void a_close_notify_ends_the_connection_after_its_data(void **state)
{
    struct plain_client *client = *state;
    bool drained = false;
    char text[16] = "";
    struct iovec part = {text, sizeof text};
    size_t got;

    assert_int_equal(SSL_write(client->ssl, "last", 4), 4);
    assert_int_equal(SSL_shutdown(client->ssl), 0);
    assert_int_equal(tls_read(client->server, &part, 1, &drained, &got, &err), STATUS_OK);
    assert_string_equal(text, "last");
    assert_int_equal(tls_read(client->server, &part, 1, &drained, &got, &err), STATUS_UNAVAILABLE);
    assert_string_equal(err.text, "the peer closed the connection");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_farewell_behind_an_attached_value_is_found),
        cmocka_unit_test(a_farewell_behind_an_attached_value_is_found_under_tls),
        cmocka_unit_test_setup_teardown(what_follows_a_change_of_keys_comes_in_the_same_turn,
                                        connect_plain_client, close_plain_client),
        cmocka_unit_test_setup_teardown(a_close_notify_ends_the_connection_after_its_data,
                                        connect_plain_client, close_plain_client),
    };

    if (tls_handshaker_open(&handshaker, &err) != STATUS_OK)
        return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    tls_handshaker_close(&handshaker);
    return failed;
}

#include "client/lib/handshake.h"

#include <errno.h>
#include <poll.h>

#include "proto/auth/proof.h"

static enum status no_answer(struct error *err)
{
    return FAIL(err, STATUS_UNAVAILABLE,
                "no answer in time; check that kvd runs there, or allow a longer timeout");
}

struct dial dial_part(const struct dial *dial, uint32_t attempts_left)
{
    struct dial part = *dial;
    uint64_t now_ns = clock_now_ns();

    if (now_ns < dial->deadline_ns)
        part.deadline_ns = now_ns + (dial->deadline_ns - now_ns) / attempts_left;
    return part;
}

enum status dial_wait(const struct dial *dial, int fd, short events, struct error *err)
{
    for (;;) {
        struct pollfd watched[] = {{.fd = fd, .events = events},
                                   {.fd = dial->cancel_fd, .events = POLLIN}};
        int wait_ms = clock_wait_ms(clock_now_ns(), dial->deadline_ns);
        if (wait_ms == 0)
            return no_answer(err);
        if (poll(watched, COUNT_OF(watched), wait_ms) < 0 && errno != EINTR)
            return FAIL(err, STATUS_SYSTEM, "cannot wait for the server: %m");
        if (watched[1].revents)
            return FAIL(err, STATUS_UNAVAILABLE, "the attempt to connect was given up");
        if (watched[0].revents)
            return STATUS_OK;
    }
}

static enum status wait_for_link(struct environment *environment, const struct link *link,
                                 const struct dial *dial, struct error *err)
{
    if (!environment)
        return dial_wait(dial, link->fd, link->blocked ? POLLIN | POLLOUT : POLLIN, err);
    if (environment->now_ns(environment) >= dial->deadline_ns)
        return no_answer(err);
    environment->wait(environment, dial->deadline_ns);
    return STATUS_OK;
}

enum status handshake_await(struct environment *environment, struct link *link,
                            const struct dial *dial, struct bytes *message, struct error *err)
{
    for (;;) {
        enum status status = link->ops->arm ? link->ops->arm(link, err) : STATUS_OK;
        if (status == STATUS_OK)
            status = link->ops->receive(link, true, err);
        if (status == STATUS_OK)
            status = link->ops->receive_control(link, message, err);
        if (status == STATUS_OK)
            break;
        if (status == STATUS_AGAIN)
            status = wait_for_link(environment, link, dial, err);
        if (status != STATUS_OK)
            return status;
    }

    struct control refusal;
    if (!control_decode(*message, &refusal) || refusal.type != CONTROL_REFUSAL)
        return STATUS_OK;
    *err = refusal.refusal;
    return err->status;
}

static enum status exchange(struct environment *environment, struct link *link,
                            const struct dial *dial, struct control *message, uint8_t expected,
                            struct error *err)
{
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct bytes answer;
    enum status status = link->ops->send_control(link, control_encode(buffer, message), err);

    if (status == STATUS_OK)
        status = handshake_await(environment, link, dial, &answer, err);
    if (status == STATUS_OK && (!control_decode(answer, message) || message->type != expected))
        return FAIL(err, STATUS_PROTOCOL, "what answers there is not a kvd; check the address");
    return status;
}

static enum status check_server(const struct link *link, const struct secret *secret,
                                const struct hello *hello, const struct challenge *challenge,
                                const struct proof *proof, struct error *err)
{
    if (!secret->present || link->ops->transport == TRANSPORT_SHM ||
        proof_holds(proof, secret, PROVER_SERVER, hello, challenge))
        return STATUS_OK;
    if (proof->has_secret)
        return FAIL(err, STATUS_DENIED, "the server's secret is not ours; check the address");
    return FAIL(err, STATUS_DENIED,
                "a secret was given, but this kvd has none to prove itself with; set its "
                "auth.secret_file, or connect without --secret-file and $KVD_SECRET_FILE");
}

enum status handshake_run(struct environment *environment, struct link *link,
                          const struct dial *dial, struct welcome *welcome, struct error *err)
{
    struct hello hello = {.least_version = WIRE_VERSION, .most_version = WIRE_VERSION};

    if (!(environment ? environment->random(environment, hello.nonce, sizeof hello.nonce)
                      : secret_random(hello.nonce, sizeof hello.nonce)))
        return FAIL(err, STATUS_SYSTEM, "cannot get random bytes: %m");
    struct control message = {.type = CONTROL_HELLO, .hello = hello};
    enum status status = exchange(environment, link, dial, &message, CONTROL_CHALLENGE, err);
    if (status != STATUS_OK)
        return status;

    struct challenge challenge = message.challenge;
    if (challenge.version != WIRE_VERSION)
        return FAIL(err, STATUS_PROTOCOL, "the server chose version %u, which we did not offer",
                    challenge.version);
    message.type = CONTROL_PROOF;
    message.proof = proof_make(dial->secret, PROVER_CLIENT, &hello, &challenge);
    status = exchange(environment, link, dial, &message, CONTROL_WELCOME, err);
    if (status == STATUS_OK)
        status = check_server(link, dial->secret, &hello, &challenge, &message.welcome.proof, err);
    if (status != STATUS_OK)
        return status;
    *welcome = message.welcome;
    return link->ops->start ? link->ops->start(link, welcome, dial, err) : STATUS_OK;
}

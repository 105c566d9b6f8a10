#include "client/lib/dial/private.h"
#include "client/lib/link/wait.h"
#include "proto/auth/proof.h"
#include "proto/wire/cluster.h"

struct handshake handshake_for(struct environment *environment, const struct target *target,
                               const struct credentials *credentials, uint64_t deadline_ns,
                               int cancel_fd, struct dialed *connection)
{
    return (struct handshake){
        .environment = environment,
        .credentials = credentials,
        .features = FEATURE_MANAGED | FEATURE_FAREWELL | FEATURE_CARRY |
                    (credentials->is_member ? FEATURE_MEMBER : 0),
        .dial = {.deadline_ns = deadline_ns,
                 .cancel_fd = cancel_fd,
                 .rdma_device = credentials->rdma_device[0] ? credentials->rdma_device : NULL,
                 .gpu_direct = credentials->gpu_direct,
                 .address_is_right = target->has_answered || target->address.cluster[0]},
        .name = target->address.cluster[0] || target->must_match ? target->name : "",
        .connection = connection,
    };
}

/* STATUS_PENDING once the message is on its way. */
static enum status ask(struct handshake *handshake, const struct control *message, uint8_t answer,
                       struct error *err)
{
    struct link *link = handshake->connection->link;
    uint8_t buffer[WIRE_MAX_CONTROL];
    enum status status = link->ops->send_control(link, control_encode(buffer, message), err);

    handshake->awaited = answer;
    return status == STATUS_OK ? STATUS_PENDING : status;
}

static enum status say_hello(struct handshake *handshake, struct error *err)
{
    struct environment *environment = handshake->environment;
    struct hello *hello = &handshake->transcript.hello;

    *hello = (struct hello){.least_version = WIRE_VERSION,
                            .most_version = WIRE_VERSION,
                            .features = handshake->features};
    if (!(environment ? environment->random(environment, hello->nonce, sizeof hello->nonce)
                      : secret_random(hello->nonce, sizeof hello->nonce)))
        return FAIL(err, STATUS_SYSTEM, "cannot get random bytes: %m");
    return ask(handshake, &(struct control){.type = CONTROL_HELLO, .hello = *hello},
               CONTROL_CHALLENGE, err);
}

static enum status take_challenge(struct handshake *handshake, const struct challenge *challenge,
                                  struct error *err)
{
    const struct credentials *credentials = handshake->credentials;
    struct transcript *transcript = &handshake->transcript;
    struct link *link = handshake->connection->link;

    if (challenge->version != WIRE_VERSION)
        return FAIL(err, STATUS_PROTOCOL, "the server chose version %u, which we did not offer",
                    challenge->version);
    handshake->connection->needs_tls =
        (challenge->features & FEATURE_TLS_ONLY) && link->ops->transport == TRANSPORT_TCP;
    if (handshake->connection->needs_tls)
        return FAIL(err, STATUS_DENIED,
                    "this kvd requires TLS; give its address as tls://HOST, and a secret");
    transcript->challenge = *challenge;
    memcpy(transcript->user, credentials->user, sizeof transcript->user);
    if (link->ops->bind && link->ops->bind(link, transcript, err) != STATUS_OK)
        return err->status;

    struct control claim = {
        .type = CONTROL_PROOF,
        .proof = proof_make(&credentials->secrets.first, PROVER_CLIENT, transcript),
        .second_proof = proof_make(&credentials->secrets.second, PROVER_CLIENT, transcript)};
    memcpy(claim.user, credentials->user, sizeof claim.user);
    return ask(handshake, &claim, CONTROL_WELCOME, err);
}

static enum status check_server(const struct handshake *handshake, const struct proof *proof,
                                struct error *err)
{
    const struct credentials *credentials = handshake->credentials;

    /* A node that ignored a user's name on its socket would give that user every right. */
    if (!credentials->secrets.first.present ||
        (handshake->connection->link->ops->transport == TRANSPORT_SHM && !credentials->user[0]) ||
        proof_check(proof, &credentials->secrets, PROVER_SERVER, &handshake->transcript))
        return STATUS_OK;
    if (proof->has_secret)
        return FAIL(err, STATUS_DENIED, "the server's secret is not ours; check the address");
    return FAIL(err, STATUS_DENIED,
                "a secret was given, but this kvd has none to prove itself with; set its "
                "auth.secret_file, or connect without --secret-file and $KVD_SECRET_FILE");
}

static enum status take_welcome(struct handshake *handshake, const struct welcome *welcome,
                                struct error *err)
{
    struct link *link = handshake->connection->link;
    const char *name = welcome->members.names[welcome->node];
    enum status status = check_server(handshake, &welcome->proof, err);

    handshake->connection->welcome = *welcome;
    handshake->connection->managed = handshake->transcript.challenge.features & FEATURE_MANAGED;
    if (status == STATUS_OK && link->ops->start)
        status = link->ops->start(link, welcome, &handshake->dial, err);
    if (status == STATUS_OK && handshake->name[0] && strcmp(name, handshake->name) != 0)
        return FAIL(err, STATUS_UNAVAILABLE, "the node there is %s", name);
    return status;
}

static enum status take_messages(struct handshake *handshake, struct error *err)
{
    enum status status = handshake->awaited ? STATUS_PENDING : say_hello(handshake, err);

    while (status == STATUS_PENDING) {
        struct bytes bytes;
        struct control message;

        status = link_take_control(handshake->connection->link, &bytes, err);
        if (status == STATUS_AGAIN)
            return environment_now_ns(handshake->environment) < handshake->dial.deadline_ns
                       ? STATUS_PENDING
                       : dial_timed_out(err);
        if (status != STATUS_OK)
            return status;
        if (!control_decode(bytes, &message) || message.type != handshake->awaited)
            return FAIL(err, STATUS_PROTOCOL, "what answers there is not a kvd; check the address");
        status = message.type == CONTROL_CHALLENGE
                     ? take_challenge(handshake, &message.challenge, err)
                     : take_welcome(handshake, &message.welcome, err);
    }
    return status;
}

static void give_up(struct handshake *handshake, struct error *err)
{
    struct link *link = handshake->connection->link;

    error_prefix(err, "%s", link->address);
    link->ops->close(link, false);
    handshake->connection->link = NULL;
}

enum status handshake_step(struct handshake *handshake, struct error *err)
{
    enum status status = take_messages(handshake, err);

    if (status != STATUS_OK && status != STATUS_PENDING)
        give_up(handshake, err);
    return status;
}

enum status handshake_run(struct handshake *handshake, struct error *err)
{
    struct environment *environment = handshake->environment;
    enum status status;

    while ((status = handshake_step(handshake, err)) == STATUS_PENDING) {
        if (environment) {
            environment->wait(environment, handshake->dial.deadline_ns);
        } else if (dial_wait_for_link(&handshake->dial, handshake->connection->link, err)) {
            give_up(handshake, err);
            return err->status;
        }
    }
    return status;
}

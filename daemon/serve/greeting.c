#include "daemon/serve/greeting.h"

#include "daemon/serve/server.h"
#include "daemon/serve/session_private.h"
#include "proto/base/clock.h"

/* A reload may change the secret, but never whether there is one. */
static bool has_secret(const struct session *session)
{
    return session->server->config.secrets.first.present;
}

static bool needs_secret(const struct session *session)
{
    return has_secret(session) && !session->server->config.allow_anonymous &&
           !session->own->trusted;
}

static bool needs_tls(const struct session *session)
{
    return session->server->config.tls_required && session->link->transport == TRANSPORT_TCP &&
           !session->own->transcript.is_bound;
}

enum status greeting_bind(struct session *session, struct tls *tls, struct error *err)
{
    session->own->owed += TLS_MEMORY;
    return tls_bind(tls, &session->own->transcript, err);
}

enum status greeting_challenge(struct session *session, const struct hello *hello,
                               struct control *answer, struct error *err)
{
    if (hello->least_version > WIRE_VERSION || hello->most_version < WIRE_VERSION)
        return FAIL(err, STATUS_PROTOCOL,
                    "the client speaks versions %u to %u of the protocol, and this kvd speaks %d; "
                    "upgrade the older of the two",
                    hello->least_version, hello->most_version, WIRE_VERSION);

    bool managed = session->server->config.managed;
    if (managed && !(hello->features & FEATURE_MANAGED))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "this kvd is in a managed cluster, whose map the client's libkvd is too old to "
                    "follow; upgrade libkvd");

    struct transcript *transcript = &session->own->transcript;
    transcript->hello = *hello;
    transcript->challenge = (struct challenge){
        .version = WIRE_VERSION,
        .features = (managed ? FEATURE_MANAGED : 0U) | (needs_tls(session) ? FEATURE_TLS_ONLY : 0U),
        .needs_secret = needs_secret(session)};
    if (!session->server->config.random(transcript->challenge.nonce, CONTROL_NONCE_SIZE))
        return FAIL(err, STATUS_SYSTEM, "the server has no source of randomness");
    answer->type = CONTROL_CHALLENGE;
    answer->challenge = transcript->challenge;
    return STATUS_OK;
}

/* A member proves the cluster's secret even where its front acts as a user. */
static enum status check_claim(struct session *session, const struct control *claim,
                               struct secret *proved, struct error *err)
{
    struct session_private *own = session->own;
    bool as_member = own->transcript.hello.features & FEATURE_MEMBER;
    struct secret_pair secrets;

    if (needs_tls(session))
        return FAIL(err, STATUS_DENIED,
                    "this kvd requires TLS; give its address as tls://HOST, and upgrade a libkvd "
                    "that does not know tls://");
    if (!claim->proof.has_secret && needs_secret(session))
        return FAIL(err, STATUS_DENIED,
                    "this kvd needs a secret; name a copy of its auth.secret_file with "
                    "--secret-file or $KVD_SECRET_FILE");

    memcpy(own->transcript.user, claim->user, sizeof claim->user);
    user_release(own->user);
    own->user = users_find(session->server, claim->user, &secrets);
    if (!claim->user[0] || as_member)
        secrets = keyring_read(&session->server->keyring);
    const struct secret *first =
        proof_check(&claim->proof, &secrets, PROVER_CLIENT, &own->transcript);
    const struct secret *second =
        proof_check(&claim->second_proof, &secrets, PROVER_CLIENT, &own->transcript);
    *proved = first ? *first : second ? *second : (struct secret){0};
    explicit_bzero(&secrets, sizeof secrets);

    if (claim->user[0] && (!own->user || !proved->present))
        return FAIL(err, STATUS_DENIED,
                    "the user's name or secret is wrong; check both against this kvd's "
                    "auth.users_file");
    if (claim->proof.has_secret && has_secret(session) && !own->trusted && !proved->present)
        return FAIL(
            err, STATUS_DENIED,
            "the secret is wrong; use an exact copy of this kvd's auth.secret_file (a stray "
            "space or empty line counts, and kvctl doctor points one out), or name its user");
    own->is_member = as_member && (!has_secret(session) || (proved->present && !own->trusted));
    own->may_be_member =
        !claim->user[0] && (!has_secret(session) || (proved->present && !own->trusted));
    return STATUS_OK;
}

enum status greeting_welcome(struct session *session, const struct control *claim,
                             struct control *answer, struct error *err)
{
    const struct server_config *config = &session->server->config;
    struct secret proved;

    if (check_claim(session, claim, &proved, err) != STATUS_OK) {
        counter_add_shared(&session->server->counters.sessions_denied, 1);
        return err->status;
    }

    const struct server_desk *desk = session->server->desk;
    answer->type = CONTROL_WELCOME;
    answer->welcome = (struct welcome){
        .session = session->id,
        .epoch = desk ? atomic_load(&desk->epoch) : 0,
        .workers = config->workers,
        .frame_size = session->frame_size,
        .park_us = (uint32_t)(session->link->park_ns / NS_PER_US),
        .max_key = WIRE_MAX_KEY,
        .max_value = WIRE_MAX_VALUE,
        .node = config->node,
        .members = config->members,
    };
    memcpy(answer->welcome.cluster, config->cluster, sizeof config->cluster);
    memcpy(answer->welcome.registry, config->registry, sizeof config->registry);

    /* Only a client that has proved itself gets a proof, with which it could test guesses. */
    answer->welcome.proof = proof_make(&proved, PROVER_SERVER, &session->own->transcript);
    explicit_bzero(&proved, sizeof proved);
    return STATUS_OK;
}

#include "daemon/serve/greeting.h"

#include "daemon/serve/server.h"
#include "daemon/serve/session_private.h"
#include "proto/auth/proof.h"
#include "proto/base/clock.h"

static bool needs_secret(const struct session *session)
{
    const struct server_config *config = &session->server->config;

    return config->secret.present && !config->allow_anonymous && !session->own->trusted;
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

    session->own->hello = *hello;
    session->own->challenge = (struct challenge){.version = WIRE_VERSION,
                                                 .features = managed ? FEATURE_MANAGED : 0,
                                                 .needs_secret = needs_secret(session)};
    if (!session->server->config.random(session->own->challenge.nonce, CONTROL_NONCE_SIZE))
        return FAIL(err, STATUS_SYSTEM, "the server has no source of randomness");
    answer->type = CONTROL_CHALLENGE;
    answer->challenge = session->own->challenge;
    return STATUS_OK;
}

static enum status check_proof(const struct session *session, const struct proof *proof,
                               struct error *err)
{
    const struct secret *secret = &session->server->config.secret;

    if (!proof->has_secret && needs_secret(session))
        return FAIL(err, STATUS_DENIED,
                    "this kvd needs a secret; name a copy of its auth.secret_file with "
                    "--secret-file or $KVD_SECRET_FILE");
    if (proof->has_secret && secret->present && !session->own->trusted &&
        !proof_holds(proof, secret, PROVER_CLIENT, &session->own->hello, &session->own->challenge))
        return FAIL(
            err, STATUS_DENIED,
            "the secret is wrong; use an exact copy of this kvd's auth.secret_file (a stray "
            "space or empty line counts, and kvctl doctor points one out)");
    return STATUS_OK;
}

enum status greeting_welcome(struct session *session, const struct proof *proof,
                             struct control *answer, struct error *err)
{
    const struct server_config *config = &session->server->config;
    enum status status = check_proof(session, proof, err);
    if (status != STATUS_OK)
        return status;

    const struct server_desk *desk = session->server->desk;
    session->own->may_be_member =
        !config->secret.present || (proof->has_secret && !session->own->trusted);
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
    if (proof->has_secret && !session->own->trusted)
        answer->welcome.proof = proof_make(&config->secret, PROVER_SERVER, &session->own->hello,
                                           &session->own->challenge);
    return STATUS_OK;
}

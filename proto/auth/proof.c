#include "proto/auth/proof.h"

enum { TRANSCRIPT_SIZE = 2 * CONTROL_NONCE_SIZE + WIRE_NAME_SIZE + PROOF_BINDING_SIZE + 32 };

static const char *const purposes[] = {"kvd client proof", "kvd server proof"};

static struct bytes transcribe(uint8_t buffer[TRANSCRIPT_SIZE], const struct transcript *transcript)
{
    const struct hello *hello = &transcript->hello;
    const struct challenge *challenge = &transcript->challenge;
    struct encoder out = {.data = buffer, .capacity = TRANSCRIPT_SIZE};

    encode_u16(&out, hello->least_version);
    encode_u16(&out, hello->most_version);
    encode_u64(&out, hello->features);
    encode_bytes(&out, hello->nonce, CONTROL_NONCE_SIZE);
    encode_u16(&out, challenge->version);
    encode_u64(&out, challenge->features);
    encode_bytes(&out, challenge->nonce, CONTROL_NONCE_SIZE);
    if (transcript->user[0] || transcript->is_bound)
        encode_text(&out, transcript->user);
    if (transcript->is_bound)
        encode_bytes(&out, transcript->binding, sizeof transcript->binding);
    return encoded(&out);
}

struct proof proof_make(const struct secret *secret, enum prover prover,
                        const struct transcript *transcript)
{
    uint8_t buffer[TRANSCRIPT_SIZE];
    struct proof proof = {.has_secret = secret->present};

    if (secret->present)
        secret_sign(secret, purposes[prover], transcribe(buffer, transcript), proof.mac);
    return proof;
}

const struct secret *proof_check(const struct proof *proof, const struct secret_pair *secrets,
                                 enum prover prover, const struct transcript *transcript)
{
    uint8_t buffer[TRANSCRIPT_SIZE];

    return proof->has_secret ? secret_pair_verify(secrets, purposes[prover],
                                                  transcribe(buffer, transcript), proof->mac)
                             : NULL;
}
